// Writes what cuBLASLt needs beside the codes: both operands' scales, swizzled and padded with
// zeros, the bias without gaps, and one factor for alpha and the global scales. A warp takes one
// tile of scales at a time, and each lane 16 bytes of it.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/params.hpp"
#include "gemm/scale_tile.cuh"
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
    uint4 words = read_scale_tile(operand.source, operand.rows, blocks,
                                  static_cast<int>(tile / across) * kSwizzleRows,
                                  static_cast<int>(tile % across) * kSwizzleBlocks);
    if (operand.source.format == Format::nvfp4) spoil_negatives(words);
    reinterpret_cast<uint4*>(operand.scales + tile * kSwizzleTileBytes)[ptx::lane()] = words;
  }
};

}  // namespace truetile::kernels
