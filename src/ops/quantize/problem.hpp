#pragma once

#include <cstdint>

#include "core/format.hpp"
#include "truetile/block_scaled.hpp"

namespace truetile {

inline std::string_view format_name(kernels::Format format) {
  return name_of(static_cast<Format>(format));
}

// A validated BlockScaled, as back ends take it. Both tensors are uint8, have one rank of 2 or
// more, and may have any strides.
struct Quantized {
  TensorView data;    // (..., rows, bytes)
  TensorView scales;  // (..., rows, blocks), padded if swizzled
  kernels::Format format = kernels::Format::mxfp8;
  bool swizzled = false;
  float* global_scale = nullptr;  // on the tensors' device; 1 if null

  std::int64_t rows() const { return data.shape[data.rank - 2]; }
  std::int64_t columns() const { return data.shape[data.rank - 1] * elements_per_byte(format); }
  std::int64_t blocks() const {
    return kernels::ceil_div<std::int64_t>(columns(), block_size(format));
  }
};

}  // namespace truetile

namespace truetile::cpu {

// Values have the rank of the quantised tensor. Outputs are contiguous, and inputs have any
// strides. Tensors may be empty.

// For NVFP4, writes the global scale too.
void quantize(const TensorView& x, const Quantized& out, Rounding rounding);

void dequantize(const Quantized& tensor, const TensorView& out);

// `count` values from one row of a tensor of rank 2, without the global scale.
void dequantize_row(const Quantized& matrix, std::int64_t row, std::int64_t first_column,
                    std::int64_t count, float* out);

// `out` is uint8, in the layout that `tensor` does not have.
void convert_scales(const Quantized& tensor, const TensorView& out);

}  // namespace truetile::cpu
