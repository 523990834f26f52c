// The launches of a block-scaled product, for kernels that have been chosen.
#pragma once

#include <optional>

#include "cuda/registry.hpp"
#include "plan/scaled_mm.hpp"

namespace truetile::cuda {

kernels::GemmResult result_of(const ScaledMmProblem& problem, const TensorView& out);

struct GemmKernel {
  Proven<plan::GemmConfig> proven;
  plan::GemmGrid grid;
};

// With `fp8`, the operands are folded first, and the device decides which of the two kernels
// writes the result. `exact` is absent only in a self-check.
struct GemmKernels {
  std::optional<GemmKernel> exact;
  std::optional<GemmKernel> fp8;
};

void launch_gemm(const ScaledMmProblem& problem, const TensorView& out, const GemmKernels& kernels,
                 int part_steps, runtime::Stream& stream);

void launch_gemm(const ScaledMmProblem& problem, const TensorView& out,
                 const Proven<plan::PortableGemmConfig>& kernel, int part_steps,
                 runtime::Stream& stream);

}  // namespace truetile::cuda
