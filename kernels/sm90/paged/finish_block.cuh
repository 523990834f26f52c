// What a block needs between landing and the tensor cores. A slot that no query sees may hold NaN.
// The mask takes care of its key, but its value must be zero, since 0 * NaN is NaN.
#pragma once

#include "common/band.hpp"
#include "common/decode.cuh"
#include "sm90/tile.cuh"

namespace truetile::kernels::sm90 {

// By one warp.
template <int kRows, int kColumns>
TT_DEVICE void zero_rows_outside(SharedTile<kRows, kColumns>& tile, Range kept) {
#pragma unroll 1
  for (int row = ptx::lane(); row < kRows; row += kWarpThreads) {
    if (row >= kept.begin && row < kept.end) continue;
    const auto start = tile.place(row, 0);
#pragma unroll
    for (int column = 0; column < kColumns; column += 8)
      ptx::store_four_words(start.further(column), {0, 0, 0, 0});
  }
}

// From e4m3 to float16, by one warpgroup. Neighbouring threads take neighbouring rows, which the
// swizzle puts in different banks.
template <int kRows, int kColumns>
TT_DEVICE void widen_rows(const SharedTile<kRows, kColumns / 2>& codes,
                          SharedTile<kRows, kColumns>& tile, Range kept) {
  constexpr int kRowThreads = kWarpgroupThreads / kRows;
  constexpr int kChunks = kColumns / 16 / kRowThreads;
  constexpr int kBatch = kChunks == 6 ? 3 : 4;
  const u32 thread =
      threadIdx.x % kWarpgroupThreads / kWarpThreads * kWarpThreads + ptx::fresh_lane();
  const int row = thread % kRows;
  const int first_column = kRowThreads == 1 ? 0 : thread / kRows * 16;
  const bool keeps = row >= kept.begin && row < kept.end;
  const auto source = codes.place(row, first_column / 2);
  const auto destination = tile.place(row, first_column);
#pragma unroll
  for (int first = 0; first < kChunks; first += kBatch) {
    const auto column_of = [&](int i) { return (first + i) * kRowThreads * 16; };
    u32 words[kBatch][4];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      ptx::load_four_words(words[i], source.further(column_of(i) / 2));
    if (kept.begin > 0 || kept.end < kRows) {
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) words[i / 4][i % 4] = keeps ? words[i / 4][i % 4] : 0;
    }
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      u32 pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        pairs[pair] =
            ptx::e4m3x2_to_f16x2(ptx::half_of(words[i / 2][i % 2 * 2 + pair / 2], pair % 2));
      }
      ptx::store_four_words(destination.further(column_of(i / 2) + i % 2 * 8), pairs);
    }
  }
}

}  // namespace truetile::kernels::sm90
