// What a block needs between landing and the tensor cores. A slot that no query sees may hold NaN.
// The mask takes care of its key, but its value must be zero, since 0 * NaN is NaN.
#pragma once

#include "common/band.hpp"
#include "common/decode.cuh"
#include "sm90/tile.cuh"

namespace truetile::kernels::sm90 {

// Among the last `kWarps` warps of a warpgroup. It is read anew, like ptx::fresh_lane().
template <int kWarps>
TT_DEVICE u32 thread_among() {
  return ptx::fresh_thread() % (kWarps * kWarpThreads);
}

// Each thread of `kWarps` warps takes the elements that it has in widen_rows().
template <int kWarps, int kRows, int kColumns, bool kInBands>
TT_DEVICE void zero_rows_outside(SharedTile<kRows, kColumns, kInBands>& tile, Range kept) {
  constexpr int kThreads = kWarps * kWarpThreads;
  constexpr int kRowThreads = larger(kThreads / kRows, 1);
#pragma unroll 1
  for (u32 thread = thread_among<kWarps>(); thread < kRows * kRowThreads; thread += kThreads) {
    const int row = thread % kRows;
    if (row >= kept.begin && row < kept.end) continue;
    const auto start = tile.place(row, thread / kRows * 16);
#pragma unroll
    for (int i = 0; i < kColumns / 8 / kRowThreads; ++i)
      ptx::store_four_words(start.further(i / 2 * kRowThreads * 16 + i % 2 * 8), {0, 0, 0, 0});
  }
}

// From e4m3 to float16, by `kWarps` warps. Neighbouring threads take
// neighbouring rows, which the swizzle puts in different banks.
template <int kWarps, int kRows, int kColumns, bool kInBands>
TT_DEVICE void widen_rows(const SharedTile<kRows, kColumns / 2, kInBands>& codes,
                          SharedTile<kRows, kColumns, kInBands>& tile) {
  constexpr int kRowThreads = kWarps * kWarpThreads / kRows;
  constexpr int kRoundColumns = kInBands ? kColumns / 3 : kColumns;  // longer rounds spill
  constexpr int kChunks = kRoundColumns / 16 / kRowThreads;
  constexpr int kAhead = smaller(kChunks, 4);  // reads queue behind those of the tensor cores
  const u32 thread = thread_among<kWarps>();
  const int row = thread % kRows;
  const int first_column = kRowThreads == 1 ? 0 : thread / kRows * 16;
  auto source = codes.place(row, first_column / 2);
  auto destination = tile.place(row, first_column);
  const auto column_of = [&](int chunk) { return chunk * kRowThreads * 16; };
#pragma unroll 1
  for (int round = 0; round < kColumns / kRoundColumns; ++round) {
    u32 words[kChunks][4];
#pragma unroll
    for (int chunk = -kAhead; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int half = 0; half < (chunk < 0 ? 0 : 2); ++half) {
        u32 pairs[4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
          pairs[pair] =
              ptx::e4m3x2_to_f16x2(ptx::half_of(words[chunk][half * 2 + pair / 2], pair % 2));
        ptx::store_four_words(destination.further(column_of(chunk) + half * 8), pairs);
      }
      if (chunk + kAhead < kChunks)
        ptx::load_four_words(words[chunk + kAhead], source.further(column_of(chunk + kAhead) / 2));
    }
    source.address += codes.offset(0, kRoundColumns / 2);
    destination.address += tile.offset(0, kRoundColumns);
  }
}

}  // namespace truetile::kernels::sm90
