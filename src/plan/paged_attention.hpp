// The kernels of paged attention.
#pragma once

#include <variant>
#include <vector>

#include "paged/params.hpp"
#include "plan/paged_division.hpp"
#include "plan/portable_catalogue.hpp"

namespace truetile::plan {

using kernels::sm90::PagedConfig;
using PagedKernel = std::variant<PagedConfig, sm80::PagedConfig>;

Traits traits_of(const PagedConfig& config);
KernelSpec spec_of(const PagedConfig& config);
std::vector<KernelSpec> paged_kernels();

Ranking<PagedKernel> rank_paged(const PagedProblem& problem, const Target& target,
                                const Settings& settings);

PagedDivision divide(const PagedProblem& problem, const PagedKernel& kernel, int multiprocessors);

}  // namespace truetile::plan
