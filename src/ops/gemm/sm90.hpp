// What the dense and grouped launches of Hopper's GEMM kernels share.
#pragma once

#include "ops/gemm/sm90_cases.hpp"

namespace truetile::gpu::sm90 {

KernelSpec gemm_spec(const GemmConfig& config);

extern const AuxiliaryKernel kFold;

// For the activations and `n` rows of the weights, all in the first pass. It sets `call.folding`.
kernels::FoldParams room_to_fold(GemmCall& call, int64_t n);
void launch_fold(const kernels::FoldParams& params, const GemmCall& call);

TensorView codes_of(const GemmCall& call, const kernels::BlockMatrix& matrix, int64_t rows);

// The activations, after a launch that widens them if they are anything else.
TensorView in_bfloat16(GemmCall& call);

int scale_steps_of(const GemmCall& call);

// Boxes are `bytes` of a `tile` of rows. One that is loaded in two `pieces` has no smaller box.
kernels::sm90::OperandMaps operand_maps(const TensorView& matrix, int tile, int pieces, int bytes,
                                        const Launches& launches, runtime::Fetch fetch = {});

}  // namespace truetile::gpu::sm90
