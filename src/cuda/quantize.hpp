// Values have the rank of the quantised tensor. Outputs are contiguous, and inputs have any
// strides. Tensors may be empty.
#pragma once

#include "ops/quantize/problem.hpp"
#include "truetile/block_scaled.hpp"

namespace truetile::cuda {

// For NVFP4, writes the global scale too.
void quantize(const TensorView& x, const Quantized& out, Rounding rounding,
              const Execution& execution);

void dequantize(const Quantized& tensor, const TensorView& out, const Execution& execution);

// `out` is uint8, in the layout that `tensor` does not have.
void convert_scales(const Quantized& tensor, const TensorView& out, const Execution& execution);

}  // namespace truetile::cuda
