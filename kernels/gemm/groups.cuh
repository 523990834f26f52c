// What every family's grouped GEMM does for a tile, beside its mainloop.
#pragma once

#include "core/element.cuh"
#include "gemm/params.hpp"

namespace truetile::kernels {

TT_DEVICE BlockMatrix weights_of(BlockMatrix all, const Groups& groups, int expert) {
  all.scales += expert * groups.scale_stride;
  return all;
}

// It ends with the tile's tokens.
TT_DEVICE GemmResult result_of(GemmResult all, const Groups& groups, int expert, int end) {
  all.tokens = end;
  if (all.bias.data != nullptr) all.bias.data = address_of(all.bias, expert, 0);
  if (all.factors[2] != nullptr) all.factors[2] += expert * groups.factor_stride;
  return all;
}

TT_DEVICE float gated(const Gating& gating, float gate, float up) {
  return gating.apply(gate, up,
                      [](float x) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x)); });
}

// Writes a tile of rows that have no `expert`. `warp` counts among the `warps` that share it.
TT_DEVICE void fill_tile(const GemmResult& result, const Groups& groups, int expert, Range tokens,
                         Range features, int warp, int warps) {
  const int shift = groups.gating.exists() ? 1 : 0;
  const int end = min(features.end, result.features) >> shift;
  with_element(result.element, [&]<Element kElement>() {
    const auto value = narrowed<kElement>(expert == kNoExpert ? 0 : ptx::nan());
#pragma unroll 1
    for (int token = tokens.begin + warp; token < tokens.end; token += warps) {
#pragma unroll 1
      for (int column = (features.begin >> shift) + ptx::lane(); column < end;
           column += kWarpThreads)
        static_cast<Stored<kElement>*>(result.data)[token * result.row_stride + column] = value;
    }
  });
  __syncwarp();
}

// A portable kernel has a CTA for every tile that there may be. Returns whether this one has
// anything to multiply.
TT_DEVICE bool find_tile(const GemmResult& result, const Groups& groups, int tile_features,
                         GroupTile& tile) {
  const u32 index = blockIdx.x / groups.block_tiles();
  if (index >= groups.table->count) return false;
  tile = groups.tile_of(blockIdx.x, groups.table->blocks()[index]);
  if (tile.expert >= 0) return true;
  const int first = tile.feature_tile * tile_features;
  fill_tile(result, groups, tile.expert, tile.tokens, {first, first + tile_features},
            threadIdx.x / kWarpThreads, blockDim.x / kWarpThreads);
  return false;
}

}  // namespace truetile::kernels
