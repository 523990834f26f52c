// Scales as Blackwell's tensor cores take them: in swizzled tiles of 128 rows by 4 blocks. A warp
// holds a tile, and each lane 16 bytes of it.
#pragma once

#include "core/format.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

// Up to four scales, of which `count` exist.
TT_DEVICE u32 read_scale_word(const BlockMatrix& source, int row, int block, int count) {
  const u8* const scales = source.scales + source.layout.offset(row, block);
  if (count >= 4 && reinterpret_cast<u64>(scales) % 4 == 0)
    return *reinterpret_cast<const u32*>(scales);
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= i < count ? u32{scales[i]} << 8 * i : 0;
  return word;
}

// From either layout. Scales past the matrix's `rows` and `blocks` are zero.
TT_DEVICE uint4 read_scale_tile(const BlockMatrix& source, int rows, int blocks, int first_row,
                                int first_block) {
  const auto word = [&](int quarter) {
    const int row = first_row + quarter * kWarpThreads + ptx::lane();
    return row < rows ? read_scale_word(source, row, first_block, blocks - first_block) : 0;
  };
  return {word(0), word(1), word(2), word(3)};
}

// Blackwell ignores the sign of an E4M3 scale. NaN is better than a sum that looks right.
TT_DEVICE void spoil_negatives(uint4& tile) {
  constexpr u32 kMagnitudes = 0x7f7f7f7f;
  const auto spoilt = [](u32 scales) {
    const u32 magnitudes = scales & kMagnitudes;
    const u32 negative = scales & (magnitudes + kMagnitudes) & ~kMagnitudes;  // which -0 is not
    return magnitudes | (negative >> 7) * 0x7f;
  };
  tile = {spoilt(tile.x), spoilt(tile.y), spoilt(tile.z), spoilt(tile.w)};
}

}  // namespace truetile::kernels
