// A block's asynchronous copies of rows into a tile. What is not there becomes zero.
#pragma once

#include "common/decode.cuh"
#include "common/schedule.hpp"
#include "common/swizzled_tile.cuh"
#include "ptx/copy.cuh"

namespace truetile::kernels::sm80 {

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
      for (int skipped = 0; skipped < tile.kPanels * kPanelColumns; skipped += kPanelColumns)
        ptx::copy_chunk(place.further(skipped), source + skipped * kBytes,
                        present && column + skipped < columns);
    });
  }

  // The rows from `first` on, as far as they lie between 0 and `end`.
  template <class Tile>
  static TT_DEVICE void start(Tile& tile, const HeadRows rows, int first, u32 end) {
    const i64 row_bytes = rows.stride * kBytes;
    const u32 thread = ptx::fresh_thread();
    const u8* source = reinterpret_cast<const u8*>(rows.data) + thread % kRowThreads * 16 +
                       static_cast<int>(first + thread / kRowThreads) * row_bytes;
    for_each_row(tile, [&](int row, int column, auto place) {
#pragma unroll
      for (int skipped = 0; skipped < tile.kPanels * kPanelColumns; skipped += kPanelColumns)
        ptx::copy_chunk(place.further(skipped), source + skipped * kBytes,
                        first + row < end && column + skipped < rows.columns);
      source += kRoundRows * row_bytes;
    });
  }

  // Once the thread's own copies have landed.
  template <Element kElement, class Tile>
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
          for (int i = 0; i < 4; ++i) {
            pairs[i] = ptx::e4m3x2_to_f16x2(ptx::half_of(codes[2 * half + i / 2], i % 2));
            if (kElement == Element::bfloat16)
              pairs[i] = truncate_to_pair(halves_to_floats(pairs[i]));
          }
          ptx::store_four_words(place.further(8 * half), pairs);
        }
      }
    });
  }

 private:
  static constexpr int kPanelColumns = 64;
  static constexpr int kBytes = kFp8 ? 1 : kElementBytes;
  static constexpr int kRowThreads = kPanelColumns * kBytes / 16;
  static constexpr int kRoundRows = kThreads / kRowThreads;

  template <class Tile>
  static TT_DEVICE void for_each_row(Tile& tile, auto visit) {
    static_assert(Tile::kPanelColumns == kPanelColumns &&
                  (Tile::kRows % kRoundRows == 0 || Tile::kRows < kRoundRows));
    const u32 thread = ptx::fresh_thread();
    const int row = thread / kRowThreads;
    const int column = thread % kRowThreads * (16 / kBytes);
    if (Tile::kRows < kRoundRows && row >= Tile::kRows) return;
    const auto start = tile.place(row, column);
#pragma unroll
    for (int first = 0; first < Tile::kRows; first += kRoundRows)
      visit(first + row, column, typename Tile::Place{start.address + Tile::row_offset(first)});
  }
};

}  // namespace truetile::kernels::sm80
