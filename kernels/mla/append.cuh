// Writes tokens to their slots in a LatentCache. Memory bounds it. A warp takes 256 columns of a
// token, and its neighbouring lanes find a group's scale together.
#pragma once

#include "core/element.cuh"
#include "mla/params.hpp"
#include "paged/destinations.cuh"
#include "ptx/grid.cuh"
#include "ptx/narrow.cuh"

namespace truetile::kernels {

class AppendLatent {
 public:
  static TT_DEVICE void run(const AppendLatentParams& params) {
    __shared__ Destinations destinations;
    const LatentCache& cache = params.cache;
    const Range tokens = destinations.tokens(params);
    const int parts = ceil_div(cache.columns(), kWarpColumns);
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    destinations.find(params);
    for (int unit = threadIdx.x / kWarpThreads; unit < tokens.size() * parts;
         unit += kAppendThreads / kWarpThreads) {
      const auto [page, slot] = destinations[unit / parts];
      if (page < 0) continue;
      const int column = unit % parts * kWarpColumns + ptx::lane() * kChunkColumns;
      const char* const source =
          params.rows + (tokens.begin + unit / parts) * params.token_stride +
          min(column, cache.columns() - kChunkColumns) * params.column_stride;
      Chunk chunk;
      with_access(params.format, [&](auto access) {
        chunk = access.load(source, params.column_stride, kChunkColumns);
      });
      store(cache, page, slot, column, chunk);
    }
  }

 private:
  static constexpr int kWarpColumns = kWarpThreads * kChunkColumns;

  static TT_DEVICE void store(const LatentCache& cache, i64 page, i64 slot, int column,
                              Chunk chunk) {
    float largest = 0;
    for (const float value : chunk.values) largest = fmaxf(largest, fabsf(value));
    for (int lanes = 1; lanes * kChunkColumns < 1 << cache.group_shift; lanes *= 2)
      largest = fmaxf(largest, ptx::exchange(largest, lanes));
    u8* const row = cache.row(page, slot);
    if (column < cache.code_columns) {
      const float scale = cache.scale_for(largest);
      if (column % (1 << cache.group_shift) == 0)
        cache.write_scale(cache.scales(page, slot), column, scale);
      for (float& value : chunk.values) value = cache.scaled(value, scale);
      const auto* const halves = reinterpret_cast<const float4*>(chunk.values);
      *reinterpret_cast<uint2*>(row + column) = {ptx::to_e4m3x4(halves[0]),
                                                 ptx::to_e4m3x4(halves[1])};
    } else if (column < cache.columns()) {
      u8* const wide = row + cache.wide_offset + (column - cache.code_columns) * sizeof(u16);
      with_element(cache.wide, [&]<Element kElement>() {
        if constexpr (kElement != Element::float32)
          Access<kElement, true>::store(reinterpret_cast<char*>(wide), 0, kChunkColumns, chunk);
      });
    }
  }
};

}  // namespace truetile::kernels
