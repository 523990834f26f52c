// A warp's products with tiles in shared memory, for one or more strips of 16 rows.
#pragma once

#include "common/swizzled_tile.cuh"
#include "ptx/mma.cuh"

namespace truetile::kernels::sm80 {

// The left operand of multiply_transposed(), for rows of a tile from `first_row` on.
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
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i)
        ptx::mma<kElement>(d[i / 2].values + n / 2 + i % 2 * 4, a[i / 2], pairs[i % 2 * 2],
                           pairs[i % 2 * 2 + 1]);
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

// d += a * b, with a rounded first, for the columns of b from `first_panel` on.
template <Element kElement, int kStrips, int kN, int kDepth, int kColumns>
TT_DEVICE void multiply(Accumulator<kN> (&d)[kStrips], const Accumulator<kDepth> (&a)[kStrips],
                        const SwizzledTile<kDepth, kColumns>& b, int first_panel = 0) {
  Operand<kDepth> rounded[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip)
    a[strip].template round_into<kElement>(rounded[strip]);
  const u32 lane = ptx::fresh_lane();
  auto start = b.place(lane % 16, lane / 16 * 8);
  start.address += first_panel * b.kPanelBytes;
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaDepth) {
#pragma unroll
    for (int n = 0; n < kN; n += 16) {
      u32 pairs[4];
      ptx::load_matrices_transposed(pairs, start.further(n) + b.row_offset(k));
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        ptx::mma<kElement>(d[i / 2].values + n / 2 + i % 2 * 4,
                           rounded[i / 2].slices[k / kMmaDepth], pairs[i % 2 * 2],
                           pairs[i % 2 * 2 + 1]);
      }
    }
  }
}

}  // namespace truetile::kernels::sm80
