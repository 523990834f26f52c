// The kernels of MLA decode.
#pragma once

#include <variant>
#include <vector>

#include "mla/params.hpp"
#include "ops/mla/problem.hpp"
#include "plan/paged_division.hpp"
#include "plan/portable_catalogue.hpp"

namespace truetile::plan {

using kernels::sm90::MlaConfig;
using MlaKernel = std::variant<MlaConfig, sm80::MlaConfig>;

Traits traits_of(const MlaConfig& config);
KernelSpec spec_of(const MlaConfig& config);
std::vector<KernelSpec> mla_kernels();

Ranking<MlaKernel> rank_mla(const MlaProblem& problem, const Target& target,
                            const Settings& settings);

PagedDivision divide(const MlaProblem& problem, const MlaKernel& kernel, int multiprocessors);

// Whether TMA can fetch the cache's rows eight at a time.
bool loads_in_bands(const MlaProblem& problem);

}  // namespace truetile::plan
