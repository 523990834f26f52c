#pragma once

#include <optional>

#include "experts/params.hpp"
#include "ops/gemm/problem.hpp"

namespace truetile {

// A validated product of each expert's rows and weights. Any size may be 0.
struct GroupedMmProblem {
  int64_t n = 0;
  int64_t k = 0;
  Operand a;                            // (rows, K), unless there are `sources`
  Operand b;                            // (E, N, K)
  std::optional<TensorView> bias = {};  // (E, N), with any strides
  kernels::RowGroups groups = {};
  int64_t expected_rows = 0;     // of an expert; it only chooses the kernel
  const int* sources = nullptr;  // of each row among those of `a`
  kernels::Gating gating = {};
  bool fast = false;

  int64_t columns() const { return gating.exists() ? n / 2 : n; }
  const Quantized* quantized_a() const { return std::get_if<Quantized>(&a); }
  const Quantized* quantized_b() const { return std::get_if<Quantized>(&b); }
};

// db = dout^T a over each expert's rows. Both have one dtype, and `groups` has offsets.
struct WeightGradientProblem {
  TensorView dout;  // (rows, N)
  TensorView a;     // (rows, K)
  kernels::RowGroups groups;
};

// The products lack their activations and groups, of which they have only the counts.
struct MoeProblem {
  TensorView x;
  GroupedMmProblem up;
  GroupedMmProblem down;
  TensorView ids;
  TensorView weights;
  std::optional<Format> activation_format;

  int64_t tokens() const { return ids.shape[0]; }
  int64_t choices() const { return ids.shape[1]; }
  int64_t pairs() const { return tokens() * choices(); }
};

// A pair is one of a token's choices.
inline int64_t id_of(const TensorView& ids, int64_t pair) {
  const kernels::IndexTable elements = {ids.data, 1, ids.dtype == DType::int64};
  return elements[pair / ids.shape[1] * ids.strides[0] + pair % ids.shape[1] * ids.strides[1]];
}

// Room for a matrix in this format. `allocate(dtype, rows, columns)` gives a contiguous tensor.
Quantized room_to_quantize(const TensorView& x, Format format, auto allocate) {
  const BlockScaledStorage storage = storage_for(std::span(x.shape).first(2), format, false);
  const DType scales = has_float_scales(format) ? DType::float32 : DType::uint8;
  return {.data = allocate(DType::uint8, storage.data_shape[0], storage.data_shape[1]),
          .scales = allocate(scales, storage.scales_shape[0], storage.scales_shape[1]),
          .format = format,
          .global_scale = storage.needs_global_scale
                              ? static_cast<float*>(allocate(DType::float32, 1, 1).data)
                              : nullptr};
}

}  // namespace truetile

namespace truetile::cpu {

// Results have a last stride of 1, and may be empty. Offsets and ids have been checked.
void grouped_mm(const GroupedMmProblem& problem, const TensorView& out);
void weight_gradient(const WeightGradientProblem& problem, const TensorView& db);
void moe(const MoeProblem& problem, const TensorView& out);

// The steps of moe() after each product. `rows` has the row of each pair, or kNoExpert.
void activate(const TensorView& features, const kernels::Gating& gating, const TensorView& out);
void combine(const TensorView& results, const int* rows, const TensorView& weights,
             const TensorView& out);

}  // namespace truetile::cpu

namespace truetile::gpu {

void grouped_mm(const GroupedMmProblem& problem, const TensorView& out, Launches& launches);
void weight_gradient(const WeightGradientProblem& problem, const TensorView& db,
                     Launches& launches);
void moe(const MoeProblem& problem, const TensorView& out, Launches& launches);

void list_grouped_mm(KernelList& list);
void list_weight_gradient(KernelList& list);
void list_moe(KernelList& list);

}  // namespace truetile::gpu
