// The order in which a persistent kernel visits the query tiles of a dense batch.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

struct QueryTile {
  int batch = 0;
  int head = 0;
  int from_end = 0;  // 0 is the sequence's last tile, which sees the most keys under a causal mask
};

// Heads are taken a group at a time, so that the keys and values in use stay in L2. Within a group
// the longest tiles go first, so that the blocks finish together. An incomplete group comes first:
// it is the last one that needs enough tiles to level the blocks.
struct TileOrder {
  u32 heads = 1;
  u32 tiles_per_head = 1;
  u32 group_heads = 1;
  u32 first_group_heads = 1;
  u32 tiles = 0;

  constexpr QueryTile at(u32 index) const {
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
            .from_end = static_cast<int>(index / width)};
  }
};

}  // namespace truetile::kernels
