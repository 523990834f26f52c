// Values have the rank of the quantised tensor. Outputs are contiguous, and inputs have any
// strides. Tensors may be empty.
#pragma once

#include "plan/block_scaled.hpp"
#include "truetile/block_scaled.hpp"

namespace truetile::cpu {

// For NVFP4, writes the global scale too.
void quantize(const TensorView& x, const Quantized& out, Rounding rounding);

void dequantize(const Quantized& tensor, const TensorView& out);

// `count` values from one row of a tensor of rank 2, without the global scale.
void dequantize_row(const Quantized& matrix, std::int64_t row, std::int64_t first_column,
                    std::int64_t count, float* out);

// `out` is uint8, in the layout that `tensor` does not have.
void convert_scales(const Quantized& tensor, const TensorView& out);

}  // namespace truetile::cpu
