// The self-checks of sparse attention, whose kernels are those of MLA.
#pragma once

#include "ops/mla/plan.hpp"
#include "ops/sparse/problem.hpp"

namespace truetile::gpu {

// Each says how a back end's results differ from those of the CPU; empty if they do not.
std::string check_sparse(const Placement& place, const MlaVariant& variant,
                         const MlaBackend& backend);
std::string check_append_latent(const Placement& place,
                                const std::function<void(const AppendLatentProblem&)>& backend);

}  // namespace truetile::gpu
