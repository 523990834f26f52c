// Every kernel that exists.
#pragma once

#include <limits>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "attention/params.hpp"
#include "plan/candidate.hpp"
#include "plan/cublas_lt_gemm.hpp"
#include "plan/gemm_catalogue.hpp"
#include "plan/mla_decode.hpp"
#include "plan/paged_attention.hpp"
#include "plan/portable_catalogue.hpp"
#include "plan/rules.hpp"

namespace truetile::plan {

using kernels::sm90::BackwardConfig;
using kernels::sm90::ForwardConfig;

using ForwardKernel = std::variant<ForwardConfig, sm80::ForwardConfig>;
using BackwardKernel = std::variant<BackwardConfig, sm80::BackwardConfig>;

inline constexpr int kNever = std::numeric_limits<int>::max();

// With fewer, the idle half of a head's last pair costs more than multicast gains.
inline constexpr int kFewestRowsForPairs = 2048;

// A tuned shape of the forward kernel. Both thresholds are in keys seen by the average query.
struct ForwardTile {
  ForwardConfig config;
  int best_from_keys = 0;
  int two_cta_from_keys = 0;
};

// The tiles of the smallest tuned dims that hold these, by rising `best_from_keys`.
std::span<const ForwardTile> forward_tiles(int head_dim, int value_dim, bool modifies_scores);

inline constexpr std::string_view kNoDropoutWithModifiers =
    "with dropout it takes no softcap, no ALiBi, and forward only a positive scale";

// These have plain scores and no clusters.
ForwardConfig with_dropout(const ForwardTile& tile, kernels::Element element);

// A tuned shape of one backward pass. The threshold is in columns seen by the average row.
struct BackwardTile {
  BackwardConfig config;
  int two_cta_from_width = 0;
};

struct BackwardTiles {
  BackwardTile queries;
  BackwardTile keys;
  std::optional<BackwardTile> fused = {};
  int fused_from_keys = kNever;  // seen by the average query
};

// The tiles of the smallest tuned dims that hold these.
const BackwardTiles& backward_tiles(int head_dim, int value_dim);

BackwardConfig variant_of(const BackwardTile& tile, kernels::Element element, int cluster_size,
                          bool modifies_scores);
BackwardConfig with_dropout(const BackwardTile& tile, kernels::Element element);

// The small kernels, each of which has a single variant.
enum class Helper : std::uint8_t {
  gather,
  widen,
  fold,
  prepare_cublas_lt,
  schedule_packed,
  schedule_paged,
  merge_splits,
  append_kv,
  step_cache,
  backward_prepare,
  round_sums,
  add_parts,
  sink_gradient,
  merge,
  merge_backward,
  quantize_fp16,
  quantize_bf16,
  quantize_fp32,
  global_scale,
  dequantize,
  convert_scales
};

Traits traits_of(const ForwardConfig& config);
Traits traits_of(const BackwardConfig& config);
Traits traits_of(Helper helper);

// As C++ that builds it.
std::string source_of(const ForwardConfig& config);

KernelSpec spec_of(const ForwardConfig& config);
KernelSpec spec_of(const BackwardConfig& config);
KernelSpec spec_of(Helper helper);

// An operation with kernels in several families ranks a variant of their configurations.
template <class... Configs>
Traits traits_of(const std::variant<Configs...>& kernel) {
  return std::visit([](const auto& config) { return traits_of(config); }, kernel);
}

template <class... Configs>
KernelSpec spec_of(const std::variant<Configs...>& kernel) {
  return std::visit([](const auto& config) { return spec_of(config); }, kernel);
}

std::vector<KernelSpec> backward_kernels();

// Those of every family that the target and the settings allow.
std::vector<KernelSpec> all_kernels(const Target& target, const Settings& settings);
std::vector<KernelSpec> all_kernels(int arch);

}  // namespace truetile::plan
