// From the arguments of a call on a paged cache to a problem that back ends can trust. The values
// of indices and of scale tensors are left to paged_values.hpp.
#pragma once

#include "plan/append_problem.hpp"
#include "plan/paged_problem.hpp"
#include "truetile/paged.hpp"

namespace truetile::ops {

PagedProblem validate(const PagedInputs& inputs, const PagedOptions& options);

// Returns the outputs as back ends take them.
AttentionOutputs validate(const AttentionOutputs& outputs, const AttentionShape& shape,
                          const PagedInputs& inputs, const PagedOptions& options);

AppendProblem validate_append(const TensorView& k, const TensorView& v, const PagedCache& cache,
                              const TensorView& slots);

}  // namespace truetile::ops
