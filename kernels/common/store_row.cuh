// Writing results straight from registers.
#pragma once

#include "common/fragment.cuh"
#include "common/schedule.hpp"

namespace truetile::kernels {

// 16 bytes a thread. `row` is one of the thread's two.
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

// The warp's rows, of which the first `valid_rows` exist.
template <int kColumns>
TT_DEVICE void store_rows(const Operand<kColumns>& rows, u16* first_row, const StridedRows& tensor,
                          int valid_rows) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    store_row(rows, row, first_row + fragment_row(row) * tensor.row_stride,
              fragment_row(row) < valid_rows ? tensor.columns : 0);
  }
}

}  // namespace truetile::kernels
