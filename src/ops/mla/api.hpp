// From the arguments of mla_decode() to a problem that back ends can trust. The values of indices
// and of a scale tensor are checked as in paged attention.
#pragma once

#include "ops/mla/problem.hpp"
#include "truetile/mla.hpp"

namespace truetile::ops {

MlaProblem validate(const MlaInputs& inputs, const MlaOptions& options);

// Returns the outputs as back ends take them, which is with an axis for the queries.
AttentionOutputs validate(const AttentionOutputs& outputs, const AttentionShape& shape,
                          const MlaInputs& inputs);

}  // namespace truetile::ops
