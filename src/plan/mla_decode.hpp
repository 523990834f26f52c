// The kernels of MLA decode.
#pragma once

#include <vector>

#include "plan/candidate.hpp"
#include "plan/mla_problem.hpp"
#include "plan/paged_division.hpp"
#include "plan/rules.hpp"
#include "sm90/mla/config.hpp"

namespace truetile::plan {

using kernels::sm90::MlaConfig;

Traits traits_of(const MlaConfig& config);
KernelSpec spec_of(const MlaConfig& config);
std::vector<KernelSpec> mla_kernels();

Ranking<MlaConfig> rank_mla(const MlaProblem& problem, const Target& target,
                            const Settings& settings);

PagedDivision divide(const MlaProblem& problem, const MlaConfig& config, int multiprocessors);

// Whether TMA can fetch the cache's rows eight at a time.
bool loads_in_bands(const MlaProblem& problem);

}  // namespace truetile::plan
