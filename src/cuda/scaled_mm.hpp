#pragma once

#include "ops/gemm/problem.hpp"
#include "truetile/execution.hpp"

namespace truetile::cuda {

// `out` has a last stride of 1, and may be empty.
void scaled_mm(const ScaledMmProblem& problem, const TensorView& out, const Execution& execution);

// As in truetile/rehearsal.hpp. `a` is quantised, and no size is 0.
std::string rehearse_cublas_lt(const ScaledMmProblem& problem, const TensorView& out,
                               bool block_scales, const Execution& execution);

}  // namespace truetile::cuda
