#include "cuda/quantize.hpp"

#include <algorithm>

#include "cuda/enqueue.hpp"
#include "cuda/gather.hpp"
#include "cuda/quantize_trial.hpp"
#include "cuda/registry.hpp"
#include "ops/attention/problem.hpp"
#include "quantize/params.hpp"

namespace truetile::cuda {
namespace {

using kernels::ceil_div;
using kernels::kChunkColumns;
using kernels::kSegmentColumns;
using kernels::RowGroupGrid;
using kernels::u8;
using plan::Helper;
using runtime::Kernel;
using runtime::Stream;
using std::int64_t;

// All are resident at once, and together keep enough loads in flight to saturate memory.
constexpr int64_t kScanBlocksPerMultiprocessor = 4;

bool has_aligned_rows(const void* data, int64_t row_bytes, int alignment) {
  return (reinterpret_cast<std::intptr_t>(data) | row_bytes) % alignment == 0;
}

int64_t matrix_rows(const TensorView& tensor) { return tensor.shape[tensor.rank - 2]; }
int64_t columns_of(const TensorView& tensor) { return tensor.shape[tensor.rank - 1]; }

// Without padding between them, the matrices of a batch are covered as one.
RowGroupGrid grid_of(const Quantized& tensor, int64_t row_threads, bool joined) {
  const int64_t all_rows = tensor.data.size() / columns_of(tensor.data);
  if (joined) return RowGroupGrid::covering(1, all_rows, all_rows, row_threads);
  return RowGroupGrid::covering(all_rows / tensor.rows(), tensor.rows(), matrix_rows(tensor.scales),
                                row_threads);
}

// Nearly every block writes 128 bytes or more, so no GPU has the memory for 2^31 of them.
int64_t blocks_of(const RowGroupGrid& grid) {
  return ceil_div<int64_t>(grid.threads, kernels::kQuantizeThreads);
}

template <class Params>
void launch_teams(const Kernel& kernel, Params params, const Stream& stream) {
  kernel.launch(stream, blocks_of(params.grid), params, Kernel::Start::early);
}

// With an empty grid, the tensor counts as zero.
void launch_global_scale(kernels::GlobalScaleParams params, Stream& stream) {
  const Kernel& kernel = companion(stream, Helper::global_scale);
  const int64_t blocks = std::clamp<int64_t>(
      blocks_of(params.grid), 1, kScanBlocksPerMultiprocessor * stream.gpu().multiprocessors());
  params.counters = stream.counters();
  kernel.launch(stream, blocks, params, Kernel::Start::early);
}

kernels::SegmentSource source_of(const TensorView& x, Stream& stream) {
  const TensorView matrix = as_matrix(x, size_of(x.dtype), stream);
  const int64_t row_bytes = matrix.strides[0] * size_of(x.dtype);
  return {.data = static_cast<const char*>(matrix.data),
          .row_bytes = row_bytes,
          .columns = columns_of(x),
          .aligned =
              has_aligned_rows(matrix.data, row_bytes, 16) && columns_of(x) % kSegmentColumns == 0};
}

void launch_quantize(const Kernel& kernel, const TensorView& x, const Quantized& out,
                     Rounding rounding, Stream& stream) {
  const kernels::SegmentSource source = source_of(x, stream);
  if (out.format == kernels::Format::nvfp4) {
    launch_global_scale({.grid = grid_of(out, out.blocks(), true),
                         .source = source,
                         .element = element_of(x.dtype),
                         .global_scale = out.global_scale},
                        stream);
  }
  const int64_t strips = columns_of(out.scales) * block_size(out.format) / kSegmentColumns;
  const kernels::QuantizeParams params = {.grid = grid_of(out, strips, !out.swizzled),
                                          .source = source,
                                          .data = static_cast<u8*>(out.data.data),
                                          .data_aligned = has_aligned_rows(out.data.data, 0, 16) &&
                                                          out.columns() % kSegmentColumns == 0,
                                          .scales = static_cast<u8*>(out.scales.data),
                                          .layout = {columns_of(out.scales), out.swizzled},
                                          .global_scale = out.global_scale,
                                          .format = out.format,
                                          .round_up = rounding == Rounding::rceil};
  launch_teams(kernel, params, stream);
}

void launch_dequantize(const Kernel& kernel, const Quantized& tensor, const TensorView& out,
                       Stream& stream) {
  const kernels::BlockMatrix source = as_matrix(tensor, 1, stream);
  const bool whole_chunks = tensor.columns() % kChunkColumns == 0;
  const int chunk_bytes = kChunkColumns / elements_per_byte(tensor.format);
  const kernels::DequantizeParams params = {
      .grid = grid_of(tensor, ceil_div<int64_t>(tensor.columns(), kChunkColumns), !tensor.swizzled),
      .source = source,
      .source_aligned =
          whole_chunks && has_aligned_rows(source.data, source.row_bytes, chunk_bytes),
      .global_scale = tensor.global_scale,
      .columns = tensor.columns(),
      .out = static_cast<char*>(out.data),
      .out_format = {element_of(out.dtype), whole_chunks && has_aligned_rows(out.data, 0, 16)}};
  launch_teams(kernel, params, stream);
}

void launch_convert_scales(const Kernel& kernel, const Quantized& tensor, const TensorView& out,
                           Stream& stream) {
  const Quantized converted = {tensor.data, out, tensor.format, !tensor.swizzled};
  Quantized scales_alone = tensor;
  scales_alone.data.strides = {};  // a view of one byte, which spares a copy of scattered data
  scales_alone.data.shape[tensor.data.rank - 1] = 1;
  const kernels::BlockMatrix source = as_matrix(scales_alone, 1, stream);
  const kernels::ConvertScalesParams params = {.grid = grid_of(converted, columns_of(out), false),
                                               .blocks = tensor.blocks(),
                                               .source = source.scales,
                                               .source_layout = source.layout,
                                               .source_rows = matrix_rows(tensor.scales),
                                               .out = static_cast<u8*>(out.data),
                                               .out_layout = {columns_of(out), converted.swizzled}};
  launch_teams(kernel, params, stream);
}

const Kernel& proven_quantize(runtime::Stream& stream, DType dtype) {
  Helper helper = dtype == DType::float16 ? Helper::quantize_fp16 : Helper::quantize_bf16;
  if (dtype == DType::float32) helper = Helper::quantize_fp32;
  return proven_helper(stream, helper, [dtype](const Kernel& kernel, Stream& side) {
    return try_quantize(on_gpu(side), dtype, [&](const auto&... arguments) {
      launch_quantize(kernel, arguments..., side);
    });
  });
}

std::string check_dequantize(const Kernel& kernel, Stream& stream) {
  return try_dequantize(on_gpu(stream), [&](const Quantized& tensor, const TensorView& out) {
    launch_dequantize(kernel, tensor, out, stream);
  });
}

std::string check_convert_scales(const Kernel& kernel, Stream& stream) {
  return try_convert_scales(on_gpu(stream), [&](const Quantized& tensor, const TensorView& out) {
    launch_convert_scales(kernel, tensor, out, stream);
  });
}

}  // namespace

void quantize(const TensorView& x, const Quantized& out, Rounding rounding,
              const Execution& execution) {
  enqueue(x.device, execution, [&](Stream& stream) {
    const Kernel& kernel = proven_quantize(stream, x.dtype);
    if (x.size() != 0) {
      launch_quantize(kernel, x, out, rounding, stream);
    } else if (out.format == kernels::Format::nvfp4) {
      launch_global_scale({.global_scale = out.global_scale}, stream);
    }
  });
}

void dequantize(const Quantized& tensor, const TensorView& out, const Execution& execution) {
  if (out.size() == 0) return;
  enqueue(out.device, execution, [&](Stream& stream) {
    launch_dequantize(proven_helper(stream, Helper::dequantize, check_dequantize), tensor, out,
                      stream);
  });
}

void convert_scales(const Quantized& tensor, const TensorView& out, const Execution& execution) {
  if (out.size() == 0) return;
  enqueue(out.device, execution, [&](Stream& stream) {
    launch_convert_scales(proven_helper(stream, Helper::convert_scales, check_convert_scales),
                          tensor, out, stream);
  });
}

}  // namespace truetile::cuda
