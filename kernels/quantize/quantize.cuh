// The kernels that quantise to the block-scaled formats, dequantise, and convert between layouts of
// scales and of codes. Memory bounds them all, and each makes one pass. A thread takes the same few
// columns of a group of four rows, so that its loads overlap (RowGroupGrid).
#pragma once

#include "core/decode.cuh"
#include "core/element.cuh"
#include "core/format.hpp"
#include "core/repacked.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"
#include "ptx/narrow.cuh"
#include "ptx/warp.cuh"
#include "quantize/params.hpp"
#include "quantize/segment.cuh"

namespace truetile::kernels {

// A thread's place in a RowGroupGrid.
TT_DEVICE u64 thread_in_grid() {
  return static_cast<u64>(blockIdx.x) * kQuantizeThreads + threadIdx.x;
}

// The group's members are numbered from 0 to kGroupRows - 1. Those past the end of the matrix are
// padding, or nothing at all.
class RowGroup {
 public:
  // The compiler divides in 32 bits when the operands fit.
  TT_DEVICE RowGroup(const RowGroupGrid& grid, u64 thread) : grid_(grid) {
    u64 group = thread / grid.row_threads;
    position_ = thread - group * grid.row_threads;
    matrix_ = group < grid.groups ? 0 : group / grid.groups;
    group -= matrix_ * grid.groups;
    first_row_ = group / kGroupRowStep * kSwizzleRows + group % kGroupRowStep;
    rows_ = rows_until(grid.rows);
    scale_rows_ = rows_until(grid.scale_rows);
  }

  TT_DEVICE u64 matrix() const { return matrix_; }

  // Among the threads that work on these rows.
  TT_DEVICE u64 position() const { return position_; }

  TT_DEVICE bool has_values(int member) const { return member * kGroupRowStep < rows_; }
  TT_DEVICE bool has_scales(int member) const { return member * kGroupRowStep < scale_rows_; }

  TT_DEVICE i64 row_offset(int member, i64 row_bytes) const {
    return (matrix_ * grid_.rows + first_row_) * row_bytes + member * kGroupRowStep * row_bytes;
  }

  // Among scales that have `scale_rows` for each matrix.
  TT_DEVICE i64 scale_offset(int member, i64 block, ScaleLayout layout, i64 scale_rows) const {
    return layout.offset(matrix_ * scale_rows + first_row_, block) +
           member * layout.row_offset(kGroupRowStep);
  }

  TT_DEVICE i64 scale_offset(int member, i64 block, ScaleLayout layout) const {
    return scale_offset(member, block, layout, grid_.scale_rows);
  }

  // Among the rows of all matrices, padding included.
  TT_DEVICE i64 padded_row(int member) const {
    return matrix_ * grid_.scale_rows + first_row_ + member * kGroupRowStep;
  }

 private:
  TT_DEVICE int rows_until(i64 end) const {
    return ::min(end - first_row_, static_cast<i64>(kSwizzleRows));
  }

  const RowGroupGrid& grid_;
  i64 matrix_;
  i64 first_row_;
  u64 position_;
  int rows_;
  int scale_rows_;
};

// A segment from each row of a group. What lies outside the matrix is zero.
template <Element kElement>
struct GroupSegments {
  Segment<kElement> segments[kGroupRows] = {};
  int columns;  // inside the matrix

  TT_DEVICE GroupSegments(const SegmentSource& source, const RowGroup& group)
      : columns(
            columns_inside(source.columns, group.position() * kSegmentColumns, kSegmentColumns)) {
    const auto for_each_row = [&](auto load) {
      const char* const first = source.data + group.position() * sizeof(Segment<kElement>);
#pragma unroll
      for (int member = 0; member < kGroupRows; ++member) {
        if (columns == 0 || !group.has_values(member)) continue;
        load(segments[member], first + group.row_offset(member, source.row_bytes));
      }
    };
    if (source.aligned) {
      for_each_row([](Segment<kElement>& segment, const char* address) {
        segment = *reinterpret_cast<const Segment<kElement>*>(address);
      });
    } else {
      for_each_row([&](Segment<kElement>& segment, const char* address) {
        segment.load_first(address, columns);
      });
    }
  }
};

// Calls body<format>(). fp8_1x128 stands for all the formats with float32 scales.
template <class Body>
TT_DEVICE void with_any_format(Format format, Body body) {
  if (has_float_scales(format)) return body.template operator()<Format::fp8_1x128>();
  with_format(format, body);
}

// Quantises to the formats whose block is part of one row.
template <Element kElement>
class Quantize {
 public:
  static TT_DEVICE void run(const QuantizeParams& params) {
    const RowGroup group(params.grid, thread_in_grid());
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (thread_in_grid() == 0 && params.calibration.is_given()) {
      *params.global_scale = params.calibration.global_scale();
    }
    if (thread_in_grid() >= params.grid.threads) return;

    const GroupSegments<kElement> values(params.source, group);
    with_any_format(params.format,
                    [&]<Format kFormat>() { quantize<kFormat>(params, group, values); });
  }

 private:
  struct Scale {
    u32 code;          // or the bits of a float
    float multiplier;  // from values to elements
  };

  template <Format kFormat>
  static TT_DEVICE void quantize(const QuantizeParams& params, const RowGroup& group,
                                 const GroupSegments<kElement>& values) {
    constexpr int kBlockSegments = block_size(kFormat) / kSegmentColumns;
    const u64 position = group.position();
    const i64 row_bytes = static_cast<u64>(params.source.columns) / elements_per_byte(kFormat);
    const float global_scale = kFormat == Format::nvfp4 ? global_scale_of(params) : 1;
#pragma unroll
    for (int member = 0; member < kGroupRows; ++member) {
      const Segment<kElement>& segment = values.segments[member];
      u32 largest = segment.largest_bits();
#pragma unroll
      for (int mask = 1; mask < kBlockSegments; mask *= 2) {
        largest = ::max(largest, ptx::exchange(largest, mask));
      }

      Scale scale = {};  // that of padding
      if (values.columns > 0 && group.has_values(member)) {
        scale = choose_scale<kFormat>(largest, params.round_up, global_scale);
        const auto codes = SegmentCodes<kFormat>::of(segment, scale.multiplier);
        u8* const out =
            params.data + position * sizeof(codes) + group.row_offset(member, row_bytes);
        codes.store(out, params.data_aligned, values.columns);
        // This is rare, so it mends the codes in memory, where a loop needs no unrolling.
        if (!has_float_scales(kFormat) && may_overflow(largest, kElement)) [[unlikely]] {
          constexpr Minifloat kType = element_type(kFormat);
          keep_finite(kType, scale_value(kFormat, scale.code) * global_scale, kElement, out,
                      values.columns / elements_per_byte(kFormat));
        }
      }
      const i64 scale_offset = group.scale_offset(member, position / kBlockSegments, params.layout);
      if (position % kBlockSegments == 0 && group.has_scales(member)) {
        if constexpr (has_float_scales(kFormat)) {
          reinterpret_cast<u32*>(params.scales)[scale_offset] = scale.code;
        } else {
          params.scales[scale_offset] = scale.code;
        }
      }
    }
  }

  static TT_DEVICE float global_scale_of(const QuantizeParams& params) {
    return params.calibration.is_given() ? params.calibration.global_scale() : *params.global_scale;
  }

  template <Format kFormat>
  static TT_DEVICE Scale choose_scale(u32 largest_bits, bool round_up, float global_scale) {
    if constexpr (kFormat == Format::nvfp4) {
      const u8 code = ptx::to_e4m3x4({nvfp4_scale(__uint_as_float(largest_bits), global_scale)});
      return {code, nvfp4_multiplier(from_e4m3(code), global_scale)};
    } else if constexpr (has_float_scales(kFormat)) {
      const float scale = fp8_scale(largest_bits);
      return {__float_as_uint(scale), 1 / scale};
    } else {
      constexpr Minifloat kType = element_type(kFormat);
      const u32 code = mx_scale(largest_bits, kType, round_up);
      return {code, __uint_as_float(mx_multiplier_bits(code))};
    }
  }
};

// Finds NVFP4's global scale from the largest finite magnitude of a tensor.
class GlobalScale {
 public:
  static TT_DEVICE void run(const GlobalScaleParams& params) {
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    u32 largest = 0;
    if (params.element == Element::bfloat16) largest = scan<Element::bfloat16>(params);
    if (params.element == Element::float16) largest = scan<Element::float16>(params);
    if (params.element == Element::float32) largest = scan<Element::float32>(params);

    u32* const largest_so_far = &params.counters[0];
    u32* const finished_ctas = &params.counters[1];
    largest = __reduce_max_sync(ptx::kAllLanes, largest);
    if (ptx::lane() == 0) atomicMax(largest_so_far, largest);
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence();
    if (atomicInc(finished_ctas, gridDim.x - 1) != gridDim.x - 1) return;
    __threadfence();
    *params.global_scale = nvfp4_global_scale(__uint_as_float(atomicExch(largest_so_far, 0)));
  }

 private:
  // Goes backwards, which leaves in the L2 cache what the quantiser reads first.
  template <Element kElement>
  static TT_DEVICE u32 scan(const GlobalScaleParams& params) {
    const i64 step = static_cast<i64>(gridDim.x) * kQuantizeThreads;
    u32 largest = 0;
    for (i64 thread = params.grid.threads - 1 - thread_in_grid(); thread >= 0; thread -= step) {
      const GroupSegments<kElement> values(params.source, RowGroup(params.grid, thread));
#pragma unroll
      for (const Segment<kElement>& segment : values.segments) {
        largest = ::max(largest, largest_finite_bits(segment));
      }
    }
    return largest;
  }

  template <Element kElement>
  static TT_DEVICE u32 largest_finite_bits(const Segment<kElement>& segment) {
    if (const u32 bits = segment.largest_bits(); bits < kInfinityBits) return bits;
    u32 largest = 0;
#pragma unroll
    for (int column = 0; column < kSegmentColumns; ++column) {
      const u32 bits = __float_as_uint(segment[column]) & kNanBits;
      if (bits < kInfinityBits) largest = ::max(largest, bits);
    }
    return largest;
  }
};

// Writes the values of a block-scaled tensor.
class Dequantize {
 public:
  static TT_DEVICE void run(const DequantizeParams& params) {
    const RowGroup group(params.grid, thread_in_grid());
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (thread_in_grid() >= params.grid.threads) return;

    Chunk chunks[kGroupRows];
    with_any_format(params.source.format,
                    [&]<Format kFormat>() { read<kFormat>(params, group, chunks); });
    with_access(params.out_format, [&](auto access) {
      constexpr int kBytes = decltype(access)::kWide ? 4 : 2;
      char* const first = params.out + group.position() * kChunkColumns * kBytes;
      for_each_row(group, [&](int member) {
        access.store(first + group.row_offset(member, params.columns * kBytes), kBytes,
                     columns_of(params, group), chunks[member]);
      });
    });
  }

 private:
  template <class Step>
  static TT_DEVICE void for_each_row(const RowGroup& group, Step step) {
#pragma unroll
    for (int member = 0; member < kGroupRows; ++member) {
      if (group.has_values(member)) step(member);
    }
  }

  static TT_DEVICE int columns_of(const DequantizeParams& params, const RowGroup& group) {
    return columns_inside(params.columns, group.position() * kChunkColumns, kChunkColumns);
  }

  template <Format kFormat>
  static TT_DEVICE void read(const DequantizeParams& params, const RowGroup& group,
                             Chunk (&chunks)[kGroupRows]) {
    const BlockMatrix& source = params.source;
    const float global_scale =
        params.global_scale != nullptr
            ? params.global_scale[group.matrix() * params.global_scale_stride]
            : 1;
    const i64 block = group.position() / (block_size(kFormat) / kChunkColumns);
    u32 scales[kGroupRows] = {};  // codes, or the bits of floats
    for_each_row(group, [&](int member) {
      if constexpr (has_float_scales(kFormat)) {
        scales[member] = __float_as_uint(*source.float_scale(group.padded_row(member), block));
      } else {
        scales[member] = source.scales[group.scale_offset(member, block, source.layout)];
      }
    });
    u64 codes[kGroupRows] = {};
    load_codes<kFormat>(params, group, codes);
#pragma unroll
    for (int member = 0; member < kGroupRows; ++member) {
      const float scale = has_float_scales(kFormat) ? __uint_as_float(scales[member])
                                                    : scale_value(kFormat, scales[member]);
      chunks[member] = decode<kFormat>(codes[member], scale * global_scale);
    }
  }

  template <Format kFormat>
  static TT_DEVICE void load_codes(const DequantizeParams& params, const RowGroup& group,
                                   u64 (&codes)[kGroupRows]) {
    constexpr int kBytes = kChunkColumns / elements_per_byte(kFormat);
    if (can_repack(kFormat) && params.source.repacked) {
      static_assert(kChunkColumns == 8);
      constexpr int kChunks = kRepackedBytes / kBytes;
      const u8* const first = params.source.data + group.position() / kChunks * kRepackedBytes;
      for_each_row(group, [&](int member) {
        const CodeWords words = *reinterpret_cast<const CodeWords*>(
            first + group.row_offset(member, params.source.row_bytes));
        codes[member] = words.plain_eight<is_fp4(kFormat)>(group.position() % kChunks);
      });
      return;
    }
    const auto address = [&](int member) {
      return params.source.data + group.position() * kBytes +
             group.row_offset(member, params.source.row_bytes);
    };
    if (params.source_aligned) {
      for_each_row(group, [&](int member) {
        codes[member] = kBytes == sizeof(u64) ? *reinterpret_cast<const u64*>(address(member))
                                              : *reinterpret_cast<const u32*>(address(member));
      });
      return;
    }
#pragma unroll 1
    for (int byte = columns_of(params, group) / elements_per_byte(kFormat) - 1; byte >= 0; --byte) {
      for_each_row(group,
                   [&](int member) { codes[member] = codes[member] << 8 | address(member)[byte]; });
    }
  }

  template <Format kFormat>
  static TT_DEVICE Chunk decode(u64 codes, float scale) {
    if constexpr (is_fp4(kFormat)) {
      codes = e2m1x4_to_e5m2x4(codes) | static_cast<u64>(e2m1x4_to_e5m2x4(codes >> 16)) << 32;
    }
    constexpr bool kIsE4M3 = info_of(kFormat).element == Element::float8_e4m3;
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunkColumns; i += 2) {
      const u16 two = codes >> (i * 8);
      const u32 pair = kIsE4M3 ? ptx::e4m3x2_to_f16x2(two) : e5m2x2_to_f16x2(two);
      chunk.values[i] = ptx::widen(pair, Element::float16) * scale;
      chunk.values[i + 1] = ptx::widen(pair >> 16, Element::float16) * scale;
    }
    return chunk;
  }
};

// Copies scales from one layout to the other.
struct ConvertScales {
  static TT_DEVICE void run(const ConvertScalesParams& params) {
    const RowGroup group(params.grid, thread_in_grid());
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (thread_in_grid() >= params.grid.threads) return;

    const i64 block = group.position();
    u8 scales[kGroupRows] = {};  // as padding is
#pragma unroll
    for (int member = 0; member < kGroupRows; ++member) {
      const i64 offset =
          group.scale_offset(member, block, params.source_layout, params.source_rows);
      if (block < params.blocks && group.has_values(member)) scales[member] = params.source[offset];
    }
#pragma unroll
    for (int member = 0; member < kGroupRows; ++member) {
      const i64 offset = group.scale_offset(member, block, params.out_layout);
      if (group.has_scales(member)) params.out[offset] = scales[member];
    }
  }
};

// Copies codes from one order to the other.
struct Repack {
  static TT_DEVICE void run(const RepackParams& params) {
    const RowGroup group(params.grid, thread_in_grid());
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (thread_in_grid() >= params.grid.threads) return;

    const i64 first = group.position() * kRepackedBytes;
    CodeWords codes[kGroupRows] = {};
#pragma unroll
    for (int member = 0; member < kGroupRows; ++member) {
      const i64 offset = first + group.row_offset(member, params.source_row_bytes);
      if (group.has_values(member)) {
        codes[member] = *reinterpret_cast<const CodeWords*>(params.source + offset);
      }
    }
#pragma unroll
    for (int member = 0; member < kGroupRows; ++member) {
      const i64 offset = first + group.row_offset(member, params.grid.row_threads * kRepackedBytes);
      if (group.has_values(member)) {
        *reinterpret_cast<CodeWords*>(params.out + offset) = reorder(codes[member], params);
      }
    }
  }

 private:
  static TT_DEVICE CodeWords reorder(const CodeWords& codes, const RepackParams& params) {
    if (params.to_plain) return params.is_fp4 ? codes.plain<true>() : codes.plain<false>();
    return params.is_fp4 ? codes.repacked<true>() : codes.repacked<false>();
  }
};

}  // namespace truetile::kernels
