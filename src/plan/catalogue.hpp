// Every kernel that exists.
#pragma once

#include <span>
#include <vector>

#include "plan/candidate.hpp"
#include "plan/rules.hpp"
#include "sm90/attention_forward.hpp"

namespace truetile::plan {

using kernels::sm90::ForwardConfig;

// A tuned shape of the forward kernel. Both thresholds are in keys seen by the average query.
struct ForwardTile {
  ForwardConfig config;
  int best_from_keys = 0;
  int two_cta_from_keys = 0;
};

// The tiles of the smallest tuned dims that hold these, by rising `best_from_keys`.
std::span<const ForwardTile> forward_tiles(int head_dim, int value_dim, bool modifies_scores);

// The small kernels, each of which has a single variant.
enum class Helper : std::uint8_t { gather, merge, merge_backward };

Traits traits_of(const ForwardConfig& config);

KernelSpec spec_of(const ForwardConfig& config);
KernelSpec spec_of(Helper helper);

std::vector<KernelSpec> all_kernels(int arch);

}  // namespace truetile::plan
