#pragma once

#include "ops/gemm/problem.hpp"
#include "truetile/scaled_mm.hpp"

namespace truetile::ops {

ScaledMmProblem validate(const ScaledMmInputs& inputs, const ScaledMmOptions& options);

// Returns `out` as back ends take it.
TensorView validate(const TensorView& out, const ScaledMmProblem& problem,
                    const ScaledMmInputs& inputs, const ScaledMmOptions& options);

}  // namespace truetile::ops
