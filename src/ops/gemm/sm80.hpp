// What the portable GEMM's dense and grouped launches share.
#pragma once

#include "ops/gemm/plan.hpp"

namespace truetile::gpu::sm80 {

KernelSpec gemm_spec(const kernels::sm80::GemmConfig& config);

// Launches the kernels that prepare the operands. The tiles and the result are left to the caller.
kernels::sm80::GemmParams prepare_gemm(const kernels::sm80::GemmConfig& config, GemmCall& call);

}  // namespace truetile::gpu::sm80
