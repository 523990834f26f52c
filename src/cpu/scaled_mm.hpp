#pragma once

#include "plan/scaled_mm_problem.hpp"

namespace truetile::cpu {

// `out` has a last stride of 1, and may be empty.
void scaled_mm(const ScaledMmProblem& problem, const TensorView& out);

}  // namespace truetile::cpu
