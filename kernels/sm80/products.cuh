// A warp's products with tiles in shared memory, for one or more strips of 16 rows.
#pragma once

#include "common/swizzled_tile.cuh"
#include "ptx/mma.cuh"

namespace truetile::kernels::sm80 {

// The left operand of the products below, for rows of a tile from `first_row` on.
template <class Tile>
TT_DEVICE auto rows_of_tile(const Tile& tile, int first_row) {
  const u32 lane = ptx::fresh_lane();
  const auto start = tile.place(first_row + lane % 16, lane / 16 * 8);
  return [start](u32(&slice)[4], int strip, int column) {
    ptx::load_matrices(slice, start.further(column) + Tile::row_offset(strip * kWarpRows));
  };
}

// The same for rows in registers.
template <int kDepth, int kStrips>
TT_DEVICE auto rows_held(const Operand<kDepth> (&rows)[kStrips]) {
  return [&rows](u32(&slice)[4], int strip, int column) {
#pragma unroll
    for (int i = 0; i < 4; ++i) slice[i] = rows[strip].slices[column / kMmaDepth][i];
  };
}

// The same for an accumulator, rounded.
template <Element kElement, int kDepth, int kStrips>
TT_DEVICE auto rounded(const Accumulator<kDepth> (&rows)[kStrips]) {
  return [&rows](u32(&slice)[4], int strip, int column) {
    const float* const values = rows[strip].values + column / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) slice[i] = ptx::pack<kElement>(values[2 * i], values[2 * i + 1]);
  };
}

// The same for the columns of a tile, from `first_column` on, as rows.
template <class Tile>
TT_DEVICE auto columns_of_tile(const Tile& tile, u32 first_column) {
  const u32 lane = ptx::fresh_lane();
  const auto start = tile.place(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
  return [=](u32(&slice)[4], int strip, int row) {
    ptx::load_matrices_transposed(
        slice, start.further(first_column + strip * kWarpRows) + Tile::row_offset(row));
  };
}

// For the 16 columns of d from `n` on.
template <Element kElement, int kStrips, int kN>
TT_DEVICE void multiply_slices(Accumulator<kN> (&d)[kStrips], const u32 (&a)[kStrips][4], int n,
                               const u32 (&b)[4]) {
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i)
    ptx::mma<kElement>(d[i / 2].values + n / 2 + i % 2 * 4, a[i / 2], b[i % 2 * 2],
                       b[i % 2 * 2 + 1]);
}

struct SameColumn {
  constexpr int operator()(int column) const { return column; }
};

// d += a * b^T over `kDepth` columns. `read_a(slice, strip, column)` gives the slices of a, and
// `column_in_b(column)` says where they lie in b.
template <Element kElement, int kDepth, int kStrips, int kN, class Tile, class Columns = SameColumn>
TT_DEVICE void multiply_transposed(Accumulator<kN> (&d)[kStrips], auto read_a, const Tile& b,
                                   Columns column_in_b = {}) {
  const u32 lane = ptx::fresh_lane();
  const auto start = b.place(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
#pragma unroll
  for (int column = 0; column < kDepth; column += kMmaDepth) {
    u32 a[kStrips][4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) read_a(a[strip], strip, column);
#pragma unroll
    for (int n = 0; n < kN; n += 16) {
      u32 pairs[4];
      ptx::load_matrices(pairs, start.further(column_in_b(column)) + Tile::row_offset(n));
      multiply_slices<kElement>(d, a, n, pairs);
    }
  }
}

// The same for whole rows of two tiles.
template <Element kElement, int kStrips, int kN, int kRows, int kDepth>
TT_DEVICE void multiply_transposed(Accumulator<kN> (&d)[kStrips],
                                   const SwizzledTile<kRows, kDepth>& a, int first_row,
                                   const SwizzledTile<kN, kDepth>& b) {
  multiply_transposed<kElement, kDepth>(d, rows_of_tile(a, first_row), b);
}

// d += a * b, for the columns of b from `first_column` on, which is a multiple of 16.
template <Element kElement, int kStrips, int kN, int kDepth, int kColumns>
TT_DEVICE void multiply(Accumulator<kN> (&d)[kStrips], auto read_a,
                        const SwizzledTile<kDepth, kColumns>& b, u32 first_column = 0) {
  const u32 lane = ptx::fresh_lane();
  const auto start = b.place(lane % 16, lane / 16 * 8);
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaDepth) {
    u32 a[kStrips][4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) read_a(a[strip], strip, k);
#pragma unroll
    for (int n = 0; n < kN; n += 16) {
      u32 pairs[4];
      ptx::load_matrices_transposed(pairs, start.further(first_column + n) + b.row_offset(k));
      multiply_slices<kElement>(d, a, n, pairs);
    }
  }
}

}  // namespace truetile::kernels::sm80
