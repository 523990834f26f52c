// Tiles on Ampere and later: cp.async copies into them, and mma.sync on them. A copy writes zeros
// for what does not exist.
#pragma once

#include "core/decode.cuh"
#include "core/schedule.hpp"
#include "core/smem_tile.cuh"
#include "ptx/copy.cuh"
#include "ptx/warp.cuh"

namespace truetile::kernels::sm80 {

// Where a row of a tile comes from.
struct SourceRow {
  const void* data;
  bool present;
};

// One head of one sequence. Kept in shared memory, it takes no registers between copies.
struct HeadRows {
  const u16* data;
  i64 stride;
  int columns;

  static constexpr HeadRows of(const StridedRows& tensor, Placement sequence, int head) {
    return {tensor.of(sequence, 0, head), tensor.row_stride, tensor.columns};
  }
};

// A thread copies 16 bytes of each panel of its rows. If those are e4m3 codes, they land in the
// first half of the place of their values, so that widening needs neither more memory nor a
// barrier.
template <int kThreads, bool kFp8 = false>
class TileCopy {
 public:
  // `source_of(row)` gives a SourceRow of `columns`.
  template <class Tile>
  static TT_DEVICE void start(Tile& tile, int columns, auto source_of) {
    for_each_row(tile, [&](int row, int column, auto place) {
      const auto [data, present] = source_of(row);
      const u8* const source = static_cast<const u8*>(data) + column * kBytes;
#pragma unroll
      for (int skipped = 0; skipped < tile.kPanels * tile.kPanelColumns;
           skipped += tile.kPanelColumns)
        ptx::copy_chunk(place.further(skipped), source + skipped * kBytes,
                        present && column + skipped < columns);
    });
  }

  // The rows from `first` on, as far as they lie between 0 and `end`.
  template <class Tile>
  static TT_DEVICE void start(Tile& tile, const HeadRows rows, int first, u32 end) {
    const i64 row_bytes = rows.stride * kBytes;
    const u32 thread = ptx::fresh_thread();
    const u8* source = reinterpret_cast<const u8*>(rows.data) + thread % kRowThreads<Tile> * 16 +
                       static_cast<int>(first + thread / kRowThreads<Tile>) * row_bytes;
    for_each_row(tile, [&](int row, int column, auto place) {
#pragma unroll
      for (int skipped = 0; skipped < tile.kPanels * tile.kPanelColumns;
           skipped += tile.kPanelColumns)
        ptx::copy_chunk(place.further(skipped), source + skipped * kBytes,
                        first + row < end && column + skipped < rows.columns);
      source += kRoundRows<Tile> * row_bytes;
    });
  }

  // Once the thread's own copies have landed.
  template <class Tile>
  static TT_DEVICE void finish(Tile& tile) {
    if constexpr (!kFp8) return;
    for_each_row(tile, [&](int, int, auto place) {
#pragma unroll 1
      for (int panel = 0; panel < tile.kPanels; ++panel, place.address += tile.kPanelBytes) {
        u32 codes[4];
        ptx::load_four_words(codes, place.address);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          u32 pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            pairs[i] = e4m3x2_to_pair<Tile::kElement>(ptx::half_of(codes[2 * half + i / 2], i % 2));
          ptx::store_four_words(place.further(8 * half), pairs);
        }
      }
    });
  }

 private:
  static constexpr int kBytes = kFp8 ? 1 : 2;
  template <class Tile>
  static constexpr int kRowThreads = Tile::kPanelColumns * kBytes / 16;
  template <class Tile>
  static constexpr int kRoundRows = kThreads / kRowThreads<Tile>;

  template <class Tile>
  static TT_DEVICE void for_each_row(Tile& tile, auto visit) {
    static_assert(Tile::kRows % kRoundRows<Tile> == 0 || Tile::kRows < kRoundRows<Tile>);
    const u32 thread = ptx::fresh_thread();
    const int row = thread / kRowThreads<Tile>;
    const int column = thread % kRowThreads<Tile> * (16 / kBytes);
    if (Tile::kRows < kRoundRows<Tile> && row >= Tile::kRows) return;
    const auto start = tile.place(row, column);
#pragma unroll
    for (int first = 0; first < Tile::kRows; first += kRoundRows<Tile>) {
      // One warp's round is shorter than the period of the swizzle.
      const u32 offset = Tile::row_offset(first);
      visit(first + row, column,
            typename Tile::Place{(start.address ^ Tile::swizzled(offset) ^ offset) + offset});
    }
  }
};

// A warp's MMAs with tiles in shared memory, for one or more strips of 16 rows.

// The left operand of the MMAs below, for rows of a tile from `first_row` on.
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
template <int kDepth, int kStrips, int kN, class Tile, class Columns = SameColumn>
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
      multiply_slices<Tile::kElement>(d, a, n, pairs);
    }
  }
}

// The same for whole rows of two tiles.
template <Element kElement, int kStrips, int kN, int kRows, int kDepth>
TT_DEVICE void multiply_transposed(Accumulator<kN> (&d)[kStrips],
                                   const SmemTile<kElement, kRows, kDepth>& a, int first_row,
                                   const SmemTile<kElement, kN, kDepth>& b) {
  multiply_transposed<kDepth>(d, rows_of_tile(a, first_row), b);
}

// d += a * b, for the columns of b from `first_column` on, which is a multiple of 16.
template <Element kElement, int kStrips, int kN, int kDepth, int kColumns>
TT_DEVICE void multiply(Accumulator<kN> (&d)[kStrips], auto read_a,
                        const SmemTile<kElement, kDepth, kColumns>& b, u32 first_column = 0) {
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
