#pragma once

#include <functional>

#include "core/format.hpp"
#include "dispatch/self_check.hpp"
#include "quantize/params.hpp"
#include "truetile/block_scaled.hpp"

namespace truetile {

// A validated BlockScaled, as back ends take it. Both tensors have one rank of 2 or more, and may
// have any strides. They are uint8, but for float32 scales.
struct Quantized {
  TensorView data;    // (..., rows, bytes)
  TensorView scales;  // (..., rows, blocks), padded if swizzled
  Format format = Format::mxfp8;
  bool swizzled = false;
  float* global_scale = nullptr;    // on the tensors' device; 1 if null
  bool repacked = false;            // see core/format.hpp
  int64_t global_scale_stride = 0;  // if each matrix has its own

  int64_t rows() const { return data.shape[data.rank - 2]; }
  int64_t columns() const { return data.shape[data.rank - 1] * elements_per_byte(format); }
  int64_t blocks() const { return ceil_div<int64_t>(columns(), block_size(format)); }
};

// What decides the scales, beside the values.
struct ScaleChoice {
  ScaleChoice(Rounding rounding, kernels::Calibration calibration = {})
      : rounding(rounding), calibration(calibration) {}

  Rounding rounding;
  kernels::Calibration calibration;
};

}  // namespace truetile

namespace truetile::cpu {

// Values have the rank of the quantised tensor. Outputs are contiguous, and inputs have any
// strides. Tensors may be empty.

// One of the matrices that the last two axes hold.
TensorView matrix_at(const TensorView& tensor, int64_t index);
Quantized matrix_at(const Quantized& tensor, int64_t index);

// For NVFP4, writes the global scale too.
void quantize(const TensorView& x, const Quantized& out, ScaleChoice choice);

void dequantize(const Quantized& tensor, const TensorView& out);

// `count` values from one row of a tensor of rank 2, without the global scale.
void dequantize_row(const Quantized& matrix, int64_t row, int64_t first_column, int64_t count,
                    float* out);

// `out` is uint8, in the layout that `tensor` does not have.
void convert_scales(const Quantized& tensor, const TensorView& out);

// `out` is uint8 in the shape of the data, and gets the codes in the order that `tensor` does not
// have. The format is one of can_repack(), and rows are a multiple of 16 bytes. No scale is read.
void repack(const Quantized& tensor, const TensorView& out);

}  // namespace truetile::cpu

namespace truetile::gpu {

// As on the CPU.
void quantize(const TensorView& x, const Quantized& out, ScaleChoice choice, Launches& launches);
void dequantize(const Quantized& tensor, const TensorView& out, Launches& launches);
void convert_scales(const Quantized& tensor, const TensorView& out, Launches& launches);
void repack(const Quantized& tensor, const TensorView& out, Launches& launches);

// The tensor itself, or if it is repacked, a copy of its codes in the plain order, in scratch.
Quantized in_plain_order(const Quantized& tensor, Launches& launches);

void list_quantize(KernelList& list);
void list_convert_scales(KernelList& list);
void list_repack(KernelList& list);

using QuantizeBackend = std::function<void(const TensorView&, const Quantized&, ScaleChoice)>;
using QuantizedReader = std::function<void(const Quantized&, const TensorView&)>;

// Each says how a back end's bits differ from those of the CPU; empty if they do not.
std::string check_quantize(const Placement& place, DType dtype, const QuantizeBackend& backend);
std::string check_large_blocks(const Placement& place, DType dtype, const QuantizeBackend& backend);
std::string check_dequantize(const Placement& place, const QuantizedReader& backend);
std::string check_convert_scales(const Placement& place, const QuantizedReader& backend);
std::string check_repack(const Placement& place, const QuantizedReader& backend);

}  // namespace truetile::gpu
