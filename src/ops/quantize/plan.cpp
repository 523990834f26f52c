// Quantising on a GPU, which portable kernels do.
#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "dispatch/copies.hpp"
#include "dispatch/elements.hpp"
#include "dispatch/self_check.hpp"
#include "quantize/params.hpp"

namespace truetile::gpu {
namespace {

using kernels::info_of;
using kernels::kChunkColumns;
using kernels::kRepackedBytes;
using kernels::kSegmentColumns;
using kernels::RowGroupGrid;
using kernels::u8;

template <DType kDType, auto kCheck = check_quantize>
std::string check_quantize_from(Launches& launches) {
  return kCheck(on_gpu(launches), kDType,
                [&](const auto&... call) { quantize(call..., launches); });
}

constexpr const char* kQuantizeHeader = "quantize/quantize.cuh";
using kernels::kQuantizeThreads;

const AuxiliaryKernel kQuantizeFp16({"quantize_fp16", kQuantizeHeader, "Quantize<Element::float16>",
                                     "QuantizeParams", kQuantizeThreads,
                                     check_quantize_from<DType::float16>});
const AuxiliaryKernel kQuantizeBf16({"quantize_bf16", kQuantizeHeader,
                                     "Quantize<Element::bfloat16>", "QuantizeParams",
                                     kQuantizeThreads, check_quantize_from<DType::bfloat16>});
const AuxiliaryKernel kQuantizeFp32({"quantize_fp32", kQuantizeHeader, "Quantize<Element::float32>",
                                     "QuantizeParams", kQuantizeThreads,
                                     check_quantize_from<DType::float32>});
const AuxiliaryKernel kGlobalScale({"global_scale", kQuantizeHeader, "GlobalScale",
                                    "GlobalScaleParams", kQuantizeThreads});
const AuxiliaryKernel kDequantize({"dequantize", kQuantizeHeader, "Dequantize", "DequantizeParams",
                                   kQuantizeThreads, check_on_gpu<check_dequantize, dequantize>});
const AuxiliaryKernel kConvertScales({"convert_scales", kQuantizeHeader, "ConvertScales",
                                      "ConvertScalesParams", kQuantizeThreads,
                                      check_on_gpu<check_convert_scales, convert_scales>});
const AuxiliaryKernel kRepack({"repack", kQuantizeHeader, "Repack", "RepackParams",
                               kQuantizeThreads, check_on_gpu<check_repack, repack>});

template <DType kDType>
AuxiliaryKernel::Source large_blocks(const char* name, const char* type) noexcept {
  return {.name = name,
          .header = "quantize/large_blocks.cuh",
          .type = type,
          .params = "LargeBlockParams",
          .threads = kernels::kLargeBlockWarps * kernels::kWarpThreads,
          .check = check_quantize_from<kDType, check_large_blocks>};
}

const AuxiliaryKernel kLargeBlocksFp16(large_blocks<DType::float16>(
    "quantize_large_blocks_fp16", "QuantizeLargeBlocks<Element::float16>"));
const AuxiliaryKernel kLargeBlocksBf16(large_blocks<DType::bfloat16>(
    "quantize_large_blocks_bf16", "QuantizeLargeBlocks<Element::bfloat16>"));
const AuxiliaryKernel kLargeBlocksFp32(large_blocks<DType::float32>(
    "quantize_large_blocks_fp32", "QuantizeLargeBlocks<Element::float32>"));

const Kernel& large_blocks_kernel(DType dtype) {
  if (dtype == DType::float32) return kLargeBlocksFp32;
  return dtype == DType::float16 ? kLargeBlocksFp16 : kLargeBlocksBf16;
}

const Kernel& quantize_kernel(DType dtype) {
  if (dtype == DType::float32) return kQuantizeFp32;
  return dtype == DType::float16 ? kQuantizeFp16 : kQuantizeBf16;
}

// All are resident at once, and together keep enough loads in flight to saturate memory.
constexpr int64_t kScanCtasPerSm = 4;

bool has_aligned_rows(const void* data, int64_t row_bytes, int alignment) {
  return (reinterpret_cast<std::intptr_t>(data) | row_bytes) % alignment == 0;
}

int64_t matrix_rows(const TensorView& tensor) { return tensor.shape[tensor.rank - 2]; }
int64_t columns_of(const TensorView& tensor) { return tensor.shape[tensor.rank - 1]; }

// Without padding between them, the matrices of a batch are covered as one.
RowGroupGrid grid_of(const Quantized& tensor, int64_t row_threads, bool joined) {
  const int64_t all_rows = tensor.data.size() / columns_of(tensor.data);
  if (joined) return RowGroupGrid::covering(1, all_rows, all_rows, row_threads);
  const int64_t padded_rows = matrix_rows(tensor.scales) * info_of(tensor.format).block_rows;
  return RowGroupGrid::covering(all_rows / tensor.rows(), tensor.rows(), padded_rows, row_threads);
}

// Nearly every CTA writes 128 bytes or more, so no GPU has the memory for 2^31 of them.
int64_t ctas_of(const RowGroupGrid& grid) {
  return ceil_div<int64_t>(grid.threads, kernels::kQuantizeThreads);
}

// With an empty grid, the tensor counts as zero.
void launch_global_scale(kernels::GlobalScaleParams params, Launches& launches) {
  const int64_t ctas =
      std::clamp<int64_t>(ctas_of(params.grid), 1, kScanCtasPerSm * launches.sms());
  params.counters = launches.counters();
  launches.launch(kGlobalScale, {ctas}, params, "finds the largest value");
}

kernels::SegmentSource segments_of(const TensorView& x, Launches& launches) {
  const TensorView matrix = as_matrix(x, size_of(x.dtype), launches);
  const int64_t row_bytes = matrix.strides[0] * size_of(x.dtype);
  return {.data = static_cast<const char*>(matrix.data),
          .row_bytes = row_bytes,
          .columns = columns_of(x),
          .aligned =
              has_aligned_rows(matrix.data, row_bytes, 16) && columns_of(x) % kSegmentColumns == 0};
}

// A row gets the smallest team that holds it in one round. An empty row has a scale too.
void quantize_large_blocks(const TensorView& x, const Quantized& out, Launches& launches) {
  using kernels::kLargeBlockWarps;
  const int64_t blocks = out.scales.size();
  if (blocks == 0) return;
  const bool square = out.format == Format::fp8_128x128;
  constexpr int kWarpColumns = kernels::kWarpThreads * kernels::kRoundSegments * kSegmentColumns;
  const int64_t warps = square
                            ? kLargeBlockWarps
                            : std::max<int64_t>(ceil_div<int64_t>(out.columns(), kWarpColumns), 1);
  const auto team_warps =
      static_cast<int>(std::bit_ceil<std::uint64_t>(std::min<int64_t>(warps, kLargeBlockWarps)));
  kernels::SegmentSource source =
      x.size() > 0 ? segments_of(x, launches) : kernels::SegmentSource{};
  source.aligned = source.aligned && has_aligned_rows(out.data.data, 0, 16);
  const kernels::LargeBlockParams params = {
      .source = source,
      .data = static_cast<u8*>(out.data.data),
      .scales = static_cast<float*>(out.scales.data),
      .blocks = blocks,
      .rows = out.rows(),
      .rounds = static_cast<int>(ceil_div<int64_t>(warps, team_warps)),
      .team_shift = std::countr_zero<unsigned>(team_warps),
      .square = square};
  const auto ctas = ceil_div<int64_t>(blocks, kLargeBlockWarps / team_warps);
  launches.launch(large_blocks_kernel(x.dtype), {ctas}, params);
}

// There is nothing to write but NVFP4's global scale.
void quantize_nothing(DType dtype, const Quantized& out, ScaleChoice choice, Launches& launches) {
  if (out.format != Format::nvfp4) return;
  if (!choice.calibration.is_given()) {
    return launch_global_scale({.global_scale = out.global_scale}, launches);
  }
  const kernels::QuantizeParams params = {.grid = {.groups = 1, .row_threads = 1, .threads = 0},
                                          .global_scale = out.global_scale,
                                          .calibration = choice.calibration};
  launches.launch(quantize_kernel(dtype), {1}, params);
}

}  // namespace

void quantize(const TensorView& x, const Quantized& out, ScaleChoice choice, Launches& launches) {
  if (out.format == Format::fp8_rowwise || out.format == Format::fp8_128x128) {
    return quantize_large_blocks(x, out, launches);
  }
  launches.admit(quantize_kernel(x.dtype));  // whose check proves kGlobalScale too
  if (x.size() == 0) return quantize_nothing(x.dtype, out, choice, launches);
  const kernels::SegmentSource source = segments_of(x, launches);
  if (out.format == Format::nvfp4 && !choice.calibration.is_given()) {
    launch_global_scale({.grid = grid_of(out, out.blocks(), true),
                         .source = source,
                         .element = element_of(x.dtype),
                         .global_scale = out.global_scale},
                        launches);
  }
  const int64_t segments = columns_of(out.scales) * block_size(out.format) / kSegmentColumns;
  const kernels::QuantizeParams params = {.grid = grid_of(out, segments, !out.swizzled),
                                          .source = source,
                                          .data = static_cast<u8*>(out.data.data),
                                          .data_aligned = has_aligned_rows(out.data.data, 0, 16) &&
                                                          out.columns() % kSegmentColumns == 0,
                                          .scales = static_cast<u8*>(out.scales.data),
                                          .layout = {columns_of(out.scales), out.swizzled},
                                          .global_scale = out.global_scale,
                                          .calibration = choice.calibration,
                                          .format = out.format,
                                          .round_up = choice.rounding == Rounding::rceil};
  launches.launch(quantize_kernel(x.dtype), {ctas_of(params.grid)}, params);
}

void dequantize(const Quantized& tensor, const TensorView& out, Launches& launches) {
  if (out.size() == 0) return;
  const kernels::BlockMatrix source =
      as_matrix(tensor, tensor.repacked ? kRepackedBytes : 1, launches);
  const bool whole_chunks = tensor.columns() % kChunkColumns == 0;
  const int chunk_bytes = kChunkColumns / elements_per_byte(tensor.format);
  const bool joined =
      !tensor.swizzled && tensor.format != Format::fp8_128x128 && tensor.global_scale_stride == 0;
  const kernels::DequantizeParams params = {
      .grid = grid_of(tensor, ceil_div<int64_t>(tensor.columns(), kChunkColumns), joined),
      .source = source,
      .source_aligned =
          whole_chunks && has_aligned_rows(source.data, source.row_bytes, chunk_bytes),
      .global_scale = tensor.global_scale,
      .global_scale_stride = tensor.global_scale_stride,
      .columns = tensor.columns(),
      .out = static_cast<char*>(out.data),
      .out_format = {element_of(out.dtype), whole_chunks && has_aligned_rows(out.data, 0, 16)}};
  launches.launch(kDequantize, {ctas_of(params.grid)}, params);
}

void convert_scales(const Quantized& tensor, const TensorView& out, Launches& launches) {
  if (out.size() == 0) return;
  const Quantized converted = {tensor.data, out, tensor.format, !tensor.swizzled};
  Quantized scales_alone = tensor;
  scales_alone.data.strides = {};  // a view of one byte, which spares a copy of scattered data
  scales_alone.data.shape[tensor.data.rank - 1] = 1;
  const kernels::BlockMatrix source = as_matrix(scales_alone, 1, launches);
  const kernels::ConvertScalesParams params = {.grid = grid_of(converted, columns_of(out), false),
                                               .blocks = tensor.blocks(),
                                               .source = source.scales,
                                               .source_layout = source.layout,
                                               .source_rows = matrix_rows(tensor.scales),
                                               .out = static_cast<u8*>(out.data),
                                               .out_layout = {columns_of(out), converted.swizzled}};
  launches.launch(kConvertScales, {ctas_of(params.grid)}, params);
}

void repack(const Quantized& tensor, const TensorView& out, Launches& launches) {
  if (out.size() == 0) return;
  if (!has_aligned_rows(out.data, 0, kRepackedBytes)) {
    fail("out has address ", out.data, "; on a GPU it must start on a 16-byte boundary");
  }
  const TensorView source = as_matrix(tensor.data, kRepackedBytes, launches);
  const kernels::RepackParams params = {
      .grid = grid_of(tensor, columns_of(out) / kRepackedBytes, true),
      .source = static_cast<const u8*>(source.data),
      .source_row_bytes = source.strides[0],
      .out = static_cast<u8*>(out.data),
      .is_fp4 = is_fp4(tensor.format),
      .to_plain = tensor.repacked};
  launches.launch(kRepack, {ctas_of(params.grid)}, params,
                  "copies prepared codes into the plain order");
}

Quantized in_plain_order(const Quantized& tensor, Launches& launches) {
  Quantized plain = tensor;
  plain.repacked = false;
  if (!tensor.repacked || tensor.data.size() == 0) return plain;
  TensorView& data = plain.data;
  data.data = launches.scratch(data.size());
  int64_t stride = 1;
  for (int axis = data.rank - 1; axis >= 0; stride *= data.shape[axis--])
    data.strides[axis] = stride;
  repack(tensor, data, launches);
  return plain;
}

void list_quantize(KernelList& list) {
  list.add(kGather, kQuantizeFp16, kQuantizeBf16, kQuantizeFp32, kGlobalScale, kDequantize);
  list.add(kLargeBlocksFp16, kLargeBlocksBf16, kLargeBlocksFp32);
  list_convert_scales(list);
  list_repack(list);
}

void list_convert_scales(KernelList& list) { list.add(kConvertScales); }

void list_repack(KernelList& list) { list.add(kRepack); }

}  // namespace truetile::gpu
