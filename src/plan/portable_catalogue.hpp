// The attention kernels that run on every GPU from Ampere on.
#pragma once

#include <optional>
#include <vector>

#include "mla/params.hpp"
#include "ops/paged/problem.hpp"
#include "plan/candidate.hpp"
#include "plan/rules.hpp"

namespace truetile::plan {

namespace sm80 = kernels::sm80;

// Blocks of four warps that a multiprocessor holds, where it has the shared memory. Elsewhere they
// run one after the other.
inline constexpr int kPortableBlocks = 2;

// Each is the one with the smallest dims that hold the problem's.
sm80::ForwardConfig portable_forward(const AttentionProblem& problem);
sm80::BackwardConfig portable_backward(const AttentionProblem& problem, bool rows_are_keys);
sm80::PagedConfig portable_paged(const PagedProblem& problem);

// The key pass that gives dQ too, if the target has one and it pays.
std::optional<sm80::BackwardConfig> portable_fused(const AttentionProblem& problem,
                                                   const Target& target);
bool has_portable_fused(const Target& target);  // for any dims

Traits traits_of(const sm80::ForwardConfig& config);
Traits traits_of(const sm80::BackwardConfig& config);
Traits traits_of(const sm80::PagedConfig& config);
Traits traits_of(const sm80::MlaConfig& config);

KernelSpec spec_of(const sm80::ForwardConfig& config);
KernelSpec spec_of(const sm80::BackwardConfig& config);
KernelSpec spec_of(const sm80::PagedConfig& config);
KernelSpec spec_of(const sm80::MlaConfig& config);

std::vector<KernelSpec> portable_attention_kernels(const Target& target);

// It follows the tuned kernels of a ranking.
template <class Kernel, class Config>
void rank_portable(Ranking<Kernel>& ranking, const Config& config, const Target& target,
                   const Settings& settings) {
  ranking.push_back(
      {config, "the portable kernel", objection(traits_of(config), target, settings)});
}

}  // namespace truetile::plan
