// The order in which a persistent kernel visits the tiles of sequences with equally many of them.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

struct TileIndex {
  int batch = 0;
  int head = 0;
  int rank = 0;  // 0 is the tile with the most work under a causal mask
};

// Heads are taken one at a time, so that the rows being streamed stay in L2. The last few go as a
// group, with the longest tiles of all of them first, so that the blocks finish together.
struct TileOrder {
  u32 heads = 1;
  u32 tiles_per_head = 1;
  u32 group_heads = 1;
  u32 tiles = 0;

  constexpr TileIndex at(u32 index) const {
    const u32 group_start = tiles - group_heads * tiles_per_head;
    u32 flat_head = smaller(index, group_start) / tiles_per_head;
    u32 rank = index - flat_head * tiles_per_head;
    if (index >= group_start) {
      flat_head += rank % group_heads;
      rank /= group_heads;
    }
    return {.batch = static_cast<int>(flat_head / heads),
            .head = static_cast<int>(flat_head % heads),
            .rank = static_cast<int>(rank)};
  }
};

// What a tile order depends on, besides the lengths.
struct Tiling {
  int heads = 1;
  int tile_rows = 1;
  int clusters = 1;
  int cached_columns = 0;  // streamed rows, summed over heads, that fit one of L2's two partitions
  bool uneven = false;     // whether a mask gives some tiles more work than others

  // Equal tiles need no grouping. Unequal ones level out over two waves, and better over three if
  // what they stream still fits the cache.
  constexpr TileOrder order(int batch, int tiles_per_head, int columns) const {
    const int all_heads = batch * heads;
    const int wanted =
        clamped(cached_columns / larger(columns, 1), ceil_div(2 * clusters, tiles_per_head),
                ceil_div(3 * clusters, tiles_per_head));
    const int group_heads = uneven ? smaller(wanted, all_heads) : 1;
    return {.heads = static_cast<u32>(heads),
            .tiles_per_head = static_cast<u32>(tiles_per_head),
            .group_heads = static_cast<u32>(group_heads),
            .tiles = static_cast<u32>(all_heads * tiles_per_head)};
  }
};

}  // namespace truetile::kernels
