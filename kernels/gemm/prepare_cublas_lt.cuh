// Writes what cuBLASLt needs beside the codes: both operands' scales, swizzled and padded with
// zeros, the bias without gaps, and one factor for alpha and the global scales. A warp takes one
// tile of scales at a time, and each lane 16 bytes of it.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/params.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class PrepareCublasLt {
 public:
  static TT_DEVICE void run(const PrepareCublasLtParams& params) {
    const i64 thread = i64{blockIdx.x} * kPrepareCublasLtThreads + threadIdx.x;
    const i64 threads = i64{gridDim.x} * kPrepareCublasLtThreads;
    ptx::wait_for_previous_grid();

    const i64 first_tiles = params.operands[0].tiles;
    const i64 tiles = first_tiles + params.operands[1].tiles;
    for (i64 tile = thread / kWarpThreads; tile < tiles; tile += threads / kWarpThreads) {
      const bool second = tile >= first_tiles;
      copy_tile(params.operands[second], second ? tile - first_tiles : tile, params.blocks);
    }

    const GemmResult& result = params.result;
    if (const auto* const bias = static_cast<const u16*>(result.bias.data)) {
      for (i64 i = thread; i < result.features; i += threads) {
        params.bias[i] = bias[i * result.bias.head_stride];
      }
    }
    if (thread == 0) {
      const Factor factor(result);
      *params.scalars = {.alpha = factor.first * factor.second, .zero = 0, .one = 1};
    }
  }

 private:
  static TT_DEVICE void copy_tile(const PrepareCublasLtParams::Operand& operand, i64 tile,
                                  int blocks) {
    const int across = ceil_div(blocks, kSwizzleBlocks);
    const int first_row = static_cast<int>(tile / across) * kSwizzleRows + ptx::lane();
    const int block = static_cast<int>(tile % across) * kSwizzleBlocks;
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + i * kWarpThreads;
      words[i] = row < operand.rows ? load_word(operand.source, row, block, blocks - block) : 0;
      if (operand.source.format == Format::nvfp4) words[i] = spoil_negatives(words[i]);
    }
    auto* const destination = reinterpret_cast<uint4*>(operand.scales + tile * kSwizzleTileBytes);
    destination[ptx::lane()] = {words[0], words[1], words[2], words[3]};
  }

  // Up to four scales, of which `count` exist.
  static TT_DEVICE u32 load_word(const BlockMatrix& source, int row, int block, int count) {
    const u8* const scales = source.scales + source.layout.offset(row, block);
    if (count >= 4 && reinterpret_cast<u64>(scales) % 4 == 0) {
      return *reinterpret_cast<const u32*>(scales);
    }
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= i < count ? u32{scales[i]} << 8 * i : 0;
    return word;
  }

  // Blackwell ignores the sign of an E4M3 scale. NaN is better than a sum that looks right.
  static TT_DEVICE u32 spoil_negatives(u32 scales) {
    constexpr u32 kMagnitudes = 0x7f7f7f7f;
    const u32 magnitudes = scales & kMagnitudes;
    const u32 negative = scales & (magnitudes + kMagnitudes) & ~kMagnitudes;  // which -0 is not
    return magnitudes | (negative >> 7) * 0x7f;
  }
};

}  // namespace truetile::kernels
