// Tiles in registers, in the layouts of the tensor cores. A warp holds 16 rows. Each thread holds
// two of them, 8 apart, and in every 8 columns the pair that starts at 2 * (lane % 4).
#pragma once

#include "core/schedule.hpp"
#include "ptx/math.cuh"

namespace truetile::kernels {

inline constexpr int kThreadRows = 2;
inline constexpr int kMmaDepth = 16;  // the K of one 16-bit matrix instruction

constexpr int mma_depth(Element element) { return kMmaDepth * 16 / bits_of(element); }

// Where the thread's elements start within its warp's rows.
TT_DEVICE int fragment_row(int row, u32 lane = ptx::lane()) { return lane / 4 + 8 * row; }
TT_DEVICE int fragment_column(u32 lane = ptx::lane()) { return lane % 4 * 2; }

// Transposes the 4x4 words of four neighbouring lanes.
TT_DEVICE void transpose_quad(u32 (&words)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; step *= 2) {
    const bool upper = ptx::lane() & step;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      const u32 received = ptx::exchange(upper ? words[i] : words[i + step], step);
      words[i] = upper ? received : words[i];
      words[i + step] = upper ? words[i + step] : received;
    }
  }
}

// A 16-bit left operand, in slices of 16 columns.
template <int kColumns>
struct Operand {
  u32 slices[kColumns / kMmaDepth][4];
};

template <int kColumns, class Sum = float>
struct Accumulator {
  static constexpr int kPerRow = kColumns / 4;

  Sum values[kColumns / 2];

  // The thread's `index`th element of its `row`th row, and how far past fragment_column() it lies.
  TT_DEVICE Sum& at(int row, int index) { return values[index / 2 * 4 + row * 2 + index % 2]; }
  static constexpr int column_offset(int index) { return index / 2 * 8 + index % 2; }

  // Itself, or a copy: with a cast, ptxas serialises the wgmmas.
  template <int kFirst>
  TT_DEVICE decltype(auto) first_columns() {
    if constexpr (kFirst == kColumns) {
      return *this;
    } else {
      Accumulator<kFirst> first;
      first.for_each([&](float& value, int row, int index) { value = at(row, index); });
      return first;
    }
  }

  template <class Visitor>
  TT_DEVICE void for_each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  TT_DEVICE void scale_rows(const float (&factors)[kThreadRows]) {
    for_each([&](float& value, int row, int) { value *= factors[row]; });
  }

  TT_DEVICE void add_scaled_rows(Accumulator& terms, const float (&factors)[kThreadRows]) {
    for_each([&](float& value, int row, int index) {
      value = fmaf(terms.at(row, index), factors[row], value);
    });
  }

  TT_DEVICE void multiply_by(Accumulator& factors) {
    for_each([&](float& value, int row, int index) { value *= factors.at(row, index); });
  }

  // Leaves what round_into() loses. A kernel that is short of registers widens float16 by moving
  // its bits into place, since cvt makes it spill.
  template <Element kElement, bool kShortOfRegisters = false>
  TT_DEVICE void subtract_rounded() {
    for_each([](float& value, int, int) {
      if constexpr (kShortOfRegisters && kElement == Element::float16) {
        const int bits = ptx::pack<kElement>(0, value);
        value -= __int_as_float(bits >> 3 & 0x8fffe000) * 0x1p112F;
      } else {
        value -= ptx::widen(ptx::pack<kElement>(value, 0), kElement);
      }
    });
  }

  template <Element kElement>
  TT_DEVICE void round_into(Operand<kColumns>& operand) const {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      operand.slices[i / 4][i % 4] = ptx::pack<kElement>(values[2 * i], values[2 * i + 1]);
    }
  }
};

// Writes a row straight from registers, 16 bytes a thread. `row` is one of the thread's two.
template <int kColumns>
TT_DEVICE void store_row(const Operand<kColumns>& rows, int row, u16* destination,
                         int valid_columns) {
  const int lane_column = ptx::lane() % 4 * 8;
#pragma unroll
  for (int column = 0; column < kColumns; column += 2 * kMmaDepth) {
    const auto& left = rows.slices[column / kMmaDepth];
    const auto& right = rows.slices[column / kMmaDepth + 1];
    u32 words[4] = {left[row], left[row + 2], right[row], right[row + 2]};
    transpose_quad(words);
    if (column < valid_columns - lane_column) {
      *reinterpret_cast<uint4*>(destination + lane_column + column) = {words[0], words[1], words[2],
                                                                       words[3]};
    }
  }
}

// The warp's rows, from `first_column` on. The first `valid_rows` exist.
template <int kColumns>
TT_DEVICE void store_rows(const Operand<kColumns>& rows, u16* first_row, const StridedRows& tensor,
                          int valid_rows, int first_column = 0) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    store_row(rows, row, first_row + fragment_row(row) * tensor.row_stride + first_column,
              fragment_row(row) < valid_rows ? tensor.columns - first_column : 0);
  }
}

}  // namespace truetile::kernels
