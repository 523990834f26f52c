// The kernels of paged attention, and the bounds on their scratch.
#pragma once

#include <vector>

#include "plan/candidate.hpp"
#include "plan/paged_problem.hpp"
#include "plan/rules.hpp"
#include "sm90/paged/config.hpp"

namespace truetile::plan {

using kernels::sm90::PagedConfig;

Traits traits_of(const PagedConfig& config);
KernelSpec spec_of(const PagedConfig& config);
std::vector<KernelSpec> paged_kernels();

Ranking<PagedConfig> rank_paged(const PagedProblem& problem, const Target& target,
                                const Settings& settings);

// The most rows that split requests can have, whatever the lengths.
struct SplitRows {
  std::int64_t merged;
  std::int64_t partial;
};

SplitRows most_split_rows(const PagedProblem& problem, int multiprocessors);

}  // namespace truetile::plan
