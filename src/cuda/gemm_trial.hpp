// The small, awkward problems on which the kernels of the block-scaled product prove themselves.
#pragma once

#include <functional>
#include <string>

#include "cuda/placement.hpp"
#include "ops/gemm/problem.hpp"
#include "plan/cublas_lt_gemm.hpp"
#include "plan/gemm_catalogue.hpp"

namespace truetile::cuda {

// Few enough that every block has several tiles.
inline constexpr int kTrialMultiprocessors = 2;

// Few enough that some sums have three parts.
inline constexpr int kTrialPartSteps = 2;

// Runs the kernel alone, with K in `splits` parts. The FP8 kernel must then leave `out` as it is if
// the operands do not fold well.
using GemmBackend = std::function<void(const ScaledMmProblem&, const TensorView& out, int splits)>;

// Says how the back end's results differ from those of the CPU; empty if they do not.
std::string try_gemm(const Placement& place, const plan::GemmConfig& config,
                     const GemmBackend& backend);
std::string try_gemm(const Placement& place, const plan::PortableGemmConfig& config,
                     const GemmBackend& backend);
std::string try_gemm(const Placement& place, const plan::CublasLtGemm& config,
                     const GemmBackend& backend);

}  // namespace truetile::cuda
