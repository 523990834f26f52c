#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <span>
#include <vector>

#include "base/minifloats.hpp"
#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"
#include "dispatch/elements.hpp"
#include "ops/quantize/problem.hpp"

namespace truetile::cpu {
namespace {

using std::uint32_t;
using std::uint8_t;

// Converting an element takes about as long as this many FLOPs of a GEMM.
constexpr double kQuantizeFlopsPerElement = 64;
constexpr int64_t kPieceColumns = 4096;
constexpr int kLargestBlock = block_size(Format::fp8_1x128);

uint8_t& byte_at(const TensorView& matrix, int64_t row, int64_t column) {
  return static_cast<uint8_t*>(matrix.data)[row * matrix.strides[0] + column * matrix.strides[1]];
}

uint8_t& scale_at(const Quantized& matrix, int64_t row, int64_t block) {
  if (!matrix.swizzled) return byte_at(matrix.scales, row, block);
  const int64_t width = matrix.scales.shape[1];
  const int64_t offset = kernels::ScaleLayout{width, true}.offset(row, block);
  return byte_at(matrix.scales, offset / width, offset % width);
}

float& float_scale_at(const Quantized& matrix, int64_t row, int64_t block) {
  const TensorView& scales = matrix.scales;
  const int64_t column = matrix.format == Format::fp8_rowwise ? 0 : block;
  row /= kernels::info_of(matrix.format).block_rows;
  return static_cast<float*>(scales.data)[row * scales.strides[0] + column * scales.strides[1]];
}

void clear_padding(const Quantized& out) {
  if (out.swizzled) std::fill_n(static_cast<uint8_t*>(out.scales.data), out.scales.size(), 0);
}

// The unit of work: whole blocks of one row, and room for their values.
struct Piece {
  int64_t matrix;
  int64_t row;
  int64_t first_column;
  std::span<float> values;

  void read(const TensorView& tensor) const { read_row(in(tensor), {}, values.data(), 1); }
  void write(const TensorView& tensor) const { write_row(in(tensor), {}, values.data(), 1); }

 private:
  TensorView in(const TensorView& tensor) const {
    const TensorView whole = matrix_at(tensor, matrix);
    const int64_t offset = row * whole.strides[0] + first_column * whole.strides[1];
    return {.data = static_cast<char*>(whole.data) + offset * size_of(whole.dtype),
            .dtype = whole.dtype,
            .rank = 4,
            .shape = {1, 1, 1, std::ssize(values)},
            .strides = {0, 0, 0, whole.strides[1]}};
  }
};

template <class Step>
void for_each_piece(const Quantized& tensor, Step step) {
  if (tensor.data.size() == 0) return;
  const int64_t columns = tensor.columns();
  const int64_t rows = tensor.data.size() / tensor.data.shape[tensor.data.rank - 1];
  const int64_t row_pieces = ceil_div(columns, kPieceColumns);
  const double flops =
      kQuantizeFlopsPerElement * static_cast<double>(rows) * static_cast<double>(columns);
  run_workers(rows * row_pieces, flops, [&](TaskQueue& queue) {
    std::array<float, kPieceColumns> values;
    while (const auto task = queue.next()) {
      const int64_t row = *task / row_pieces;
      const int64_t first = *task % row_pieces * kPieceColumns;
      step(Piece{row / tensor.rows(), row % tensor.rows(), first,
                 std::span(values).first(std::min(kPieceColumns, columns - first))});
    }
  });
}

// The bits of the largest magnitude among those whose bits are at most `limit`.
uint32_t largest_bits(std::span<const float> values, std::int32_t limit) {
  std::int32_t largest = 0;
  for (const float value : values) {
    const std::int32_t magnitude = std::bit_cast<std::int32_t>(value) & 0x7fffffff;
    largest = std::max(largest, magnitude & (magnitude <= limit ? -1 : 0));
  }
  return largest;
}

float global_scale_of(const TensorView& x, const Quantized& out) {
  std::mutex mutex;
  uint32_t largest = 0;
  for_each_piece(out, [&](const Piece& piece) {
    piece.read(x);
    const uint32_t in_piece = largest_bits(piece.values, kernels::kInfinityBits - 1);
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, in_piece);
  });
  return kernels::nvfp4_global_scale(std::bit_cast<float>(largest));
}

struct BlockScale {
  uint8_t code;
  float multiplier;  // from values to elements
};

BlockScale choose_scale(uint32_t largest, const Quantized& out, Rounding rounding) {
  if (out.format == Format::nvfp4) {
    const float global = *out.global_scale;
    const uint8_t code =
        encode(kernels::kE4M3, kernels::nvfp4_scale(std::bit_cast<float>(largest), global));
    return {code, kernels::nvfp4_multiplier(decode_scale(out.format, code), global)};
  }
  const uint8_t code = mx_scale(largest, element_type(out.format), rounding == Rounding::rceil);
  return {code, std::bit_cast<float>(kernels::mx_multiplier_bits(code))};
}

void encode_block(std::span<const float> block, float multiplier, Format format, uint8_t* bytes) {
  const kernels::Minifloat type = element_type(format);
  std::array<uint8_t, kLargestBlock> codes;
  std::ranges::transform(block, codes.begin(),
                         [&](float value) { return encode(type, value * multiplier); });
  if (!is_fp4(format)) {
    std::copy_n(codes.begin(), block.size(), bytes);
    return;
  }
  for (std::size_t i = 0; i < block.size() / 2; ++i)
    bytes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

// Calls `step(block, column, values)` for the part of `values` that lies in each block.
template <class Step>
void for_each_block(Format format, int64_t column, std::span<float> values, Step step) {
  const int64_t size = block_size(format);
  for (int64_t block = column / size; !values.empty(); ++block) {
    const int64_t count = std::min((block + 1) * size - column, std::ssize(values));
    step(block, column, values.first(count));
    values = values.subspan(count);
    column += count;
  }
}

int64_t repacked_column(Format format, int64_t column) {
  const int values = kernels::kRepackedBytes * elements_per_byte(format);
  const auto value = static_cast<int>(column & (values - 1));
  return column - value + kernels::repacked_place(format, value);
}

// Of FP4, only the low four bits count.
unsigned code_at(const Quantized& matrix, int64_t row, int64_t column) {
  if (matrix.repacked) column = repacked_column(matrix.format, column);
  return is_fp4(matrix.format) ? byte_at(matrix.data, row, column >> 1) >> (column & 1) * 4
                               : byte_at(matrix.data, row, column);
}

void decode_row(const Quantized& matrix, int64_t row, int64_t first_column, float global_scale,
                std::span<float> out) {
  const Format format = matrix.format;
  for_each_block(format, first_column, out, [&](int64_t block, int64_t column, auto values) {
    const float scale = has_float_scales(format)
                            ? float_scale_at(matrix, row, block)
                            : decode_scale(format, scale_at(matrix, row, block)) * global_scale;
    for (float& value : values) {
      value = decode_element(format, code_at(matrix, row, column++)) * scale;
    }
  });
}

// Calls `step(matrix, row, block, values, bytes)` for the blocks of each row of `x`. `bytes` is
// where their codes go.
template <class Step>
void for_each_block_of(const TensorView& x, const Quantized& out, Step step) {
  for_each_piece(out, [&](const Piece& piece) {
    piece.read(x);
    const Quantized matrix = matrix_at(out, piece.matrix);
    for_each_block(out.format, piece.first_column, piece.values,
                   [&](int64_t block, int64_t column, std::span<const float> values) {
                     const int64_t byte = column / elements_per_byte(out.format);
                     step(matrix, piece.row, block, values, &byte_at(matrix.data, piece.row, byte));
                   });
  });
}

// One scale may cover the pieces of several workers, so all scales are found first.
void quantize_with_float_scales(const TensorView& x, const Quantized& out) {
  auto* const scales = static_cast<float*>(out.scales.data);
  std::vector<std::atomic<uint32_t>> largest(out.scales.size());
  for_each_block_of(x, out, [&](auto& matrix, int64_t row, int64_t block, auto values, uint8_t*) {
    std::atomic<uint32_t>& so_far = largest[&float_scale_at(matrix, row, block) - scales];
    const uint32_t bits = largest_bits(values, kernels::kNanBits);
    uint32_t seen = so_far;
    while (seen < bits && !so_far.compare_exchange_weak(seen, bits)) {
    }
  });
  std::ranges::transform(largest, scales, kernels::fp8_scale);
  for_each_block_of(x, out, [&](auto& matrix, int64_t row, int64_t block, auto values, auto bytes) {
    encode_block(values, 1 / float_scale_at(matrix, row, block), out.format, bytes);
  });
}

}  // namespace

TensorView matrix_at(const TensorView& tensor, int64_t index) {
  const int rows = tensor.rank - 2;
  int64_t offset = 0;
  for (int axis = rows - 1; axis >= 0; index /= tensor.shape[axis--]) {
    offset += index % tensor.shape[axis] * tensor.strides[axis];
  }
  return {.data = static_cast<char*>(tensor.data) + offset * size_of(tensor.dtype),
          .dtype = tensor.dtype,
          .rank = 2,
          .shape = {tensor.shape[rows], tensor.shape[rows + 1]},
          .strides = {tensor.strides[rows], tensor.strides[rows + 1]}};
}

Quantized matrix_at(const Quantized& tensor, int64_t index) {
  return {matrix_at(tensor.data, index),
          matrix_at(tensor.scales, index),
          tensor.format,
          tensor.swizzled,
          tensor.global_scale + index * tensor.global_scale_stride,
          tensor.repacked};
}

void quantize(const TensorView& x, const Quantized& out, ScaleChoice choice) {
  const Format format = out.format;
  if (has_float_scales(format)) return quantize_with_float_scales(x, out);
  float global_scale = 1;
  if (format == Format::nvfp4) {
    *out.global_scale = global_scale =
        choice.calibration.is_given() ? choice.calibration.global_scale() : global_scale_of(x, out);
  }
  clear_padding(out);
  const kernels::Element input = element_of(x.dtype);
  for_each_block_of(x, out, [&](auto& matrix, int64_t row, int64_t block, auto values, auto bytes) {
    const uint32_t largest = largest_bits(values, kernels::kNanBits);
    const BlockScale scale = choose_scale(largest, out, choice.rounding);
    scale_at(matrix, row, block) = scale.code;
    encode_block(values, scale.multiplier, format, bytes);
    if (kernels::may_overflow(largest, input)) {
      keep_finite(element_type(format), decode_scale(format, scale.code) * global_scale, input,
                  bytes, static_cast<int>(values.size()) / elements_per_byte(format));
    }
  });
}

void dequantize(const Quantized& tensor, const TensorView& out) {
  for_each_piece(tensor, [&](const Piece& piece) {
    const Quantized matrix = matrix_at(tensor, piece.matrix);
    decode_row(matrix, piece.row, piece.first_column,
               matrix.global_scale != nullptr ? *matrix.global_scale : 1, piece.values);
    piece.write(out);
  });
}

void dequantize_row(const Quantized& matrix, int64_t row, int64_t first_column, int64_t count,
                    float* out) {
  decode_row(matrix, row, first_column, 1, {out, out + count});
}

void convert_scales(const Quantized& tensor, const TensorView& out) {
  const Quantized converted = {tensor.data, out, tensor.format, !tensor.swizzled};
  clear_padding(converted);
  for_each_piece(tensor, [&](const Piece& piece) {
    const Quantized from = matrix_at(tensor, piece.matrix);
    const Quantized to = matrix_at(converted, piece.matrix);
    for_each_block(tensor.format, piece.first_column, piece.values, [&](int64_t block, auto...) {
      scale_at(to, piece.row, block) = scale_at(from, piece.row, block);
    });
  });
}

void repack(const Quantized& tensor, const TensorView& out) {
  const int per_byte = elements_per_byte(tensor.format);
  const int bits = 8 / per_byte;
  for_each_piece(tensor, [&](const Piece& piece) {
    const Quantized from = matrix_at(tensor, piece.matrix);
    uint8_t* const to =
        &byte_at(matrix_at(out, piece.matrix), piece.row, piece.first_column / per_byte);
    const auto count = static_cast<int>(piece.values.size());
    std::fill_n(to, count / per_byte, 0);
    for (int value = 0; value < count; ++value) {
      const unsigned code = code_at(from, piece.row, piece.first_column + value) % (1U << bits);
      const int64_t bit = (tensor.repacked ? value : repacked_column(tensor.format, value)) * bits;
      to[bit / 8] |= code << bit % 8;
    }
  });
}

}  // namespace truetile::cpu
