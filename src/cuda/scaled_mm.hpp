#pragma once

#include "plan/scaled_mm_problem.hpp"
#include "truetile/execution.hpp"

namespace truetile::cuda {

// `out` has a last stride of 1, and may be empty.
void scaled_mm(const ScaledMmProblem& problem, const TensorView& out, const Execution& execution);

}  // namespace truetile::cuda
