// The order in which a persistent kernel visits the tiles of sequences with equally many of them.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

struct TileIndex {
  int batch = 0;
  int head = 0;
  int rank = 0;  // 0 is the tile with the most work under a causal mask
};

// Heads are taken a group at a time, so that the rows being streamed stay in L2. Within a group
// the longest tiles go first, so that the blocks finish together. An incomplete group comes first:
// it is the last one that needs enough tiles to level the blocks.
struct TileOrder {
  u32 heads = 1;
  u32 tiles_per_head = 1;
  u32 group_heads = 1;
  u32 first_group_heads = 1;
  u32 tiles = 0;

  constexpr TileIndex at(u32 index) const {
    u32 first_head = 0;
    u32 width = first_group_heads;
    if (index >= first_group_heads * tiles_per_head) {
      index -= first_group_heads * tiles_per_head;
      const u32 group = index / (group_heads * tiles_per_head);
      index -= group * group_heads * tiles_per_head;
      first_head = first_group_heads + group * group_heads;
      width = group_heads;
    }
    const u32 flat_head = first_head + index % width;
    return {.batch = static_cast<int>(flat_head / heads),
            .head = static_cast<int>(flat_head % heads),
            .rank = static_cast<int>(index / width)};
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
            .first_group_heads = static_cast<u32>((all_heads - 1) % group_heads + 1),
            .tiles = static_cast<u32>(all_heads * tiles_per_head)};
  }
};

}  // namespace truetile::kernels
