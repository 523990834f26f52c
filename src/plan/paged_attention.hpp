// The kernels of paged attention.
#pragma once

#include <vector>

#include "plan/candidate.hpp"
#include "plan/paged_division.hpp"
#include "plan/rules.hpp"
#include "sm90/paged/config.hpp"

namespace truetile::plan {

using kernels::sm90::PagedConfig;

Traits traits_of(const PagedConfig& config);
KernelSpec spec_of(const PagedConfig& config);
std::vector<KernelSpec> paged_kernels();

Ranking<PagedConfig> rank_paged(const PagedProblem& problem, const Target& target,
                                const Settings& settings);

PagedDivision divide(const PagedProblem& problem, const PagedConfig& config, int multiprocessors);

}  // namespace truetile::plan
