// For testing, on an earlier GPU, the path that scaled_mm takes on Blackwell.
#pragma once

#include <string>

#include "truetile/scaled_mm.hpp"

namespace truetile {

/// Offers a product of two quantised operands to cuBLASLt, whatever the GPU, and goes on as
/// scaled_mm() does if it is refused. Returns why it was refused, or nothing.
///
/// Without `block_scales`, cuBLASLt is told to use a scale of 1 for each whole operand, which it
/// accepts for FP8 from sm_89 on. Its result is then right only if every block's scale is 1.
std::string rehearse_cublas_lt(const ScaledMmInputs& inputs, const TensorView& out,
                               const ScaledMmOptions& options, bool block_scales,
                               const Execution& execution = {});

}  // namespace truetile
