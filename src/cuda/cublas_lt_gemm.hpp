// The block-scaled product through cuBLASLt. Both functions return why it did not serve, and then
// have left `out` as it was; or nothing if it did.
#pragma once

#include <string>

#include "plan/cublas_lt_gemm.hpp"
#include "runtime/stream.hpp"

namespace truetile::cuda {

// Behind the self-check.
std::string multiply_by_cublas_lt(const plan::CublasLtGemm& config, const ScaledMmProblem& problem,
                                  const TensorView& out, runtime::Stream& stream);

// The same launches, with a scale of 1 for each tensor in place of its block scales, which GPUs
// take from sm_89 on. It is for tests, and has no self-check.
std::string multiply_by_cublas_lt_unscaled(const ScaledMmProblem& problem, const TensorView& out,
                                           runtime::Stream& stream);

}  // namespace truetile::cuda
