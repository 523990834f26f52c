// Which tiles of the product a block works on.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/gemm/config.hpp"

namespace truetile::kernels::sm90 {

struct TileCorner {
  int feature;
  int token;
};

// A cluster is either a pair of blocks with the same tokens, or one block for each split of K.
template <int kPair>
class TileWalk {
 public:
  explicit TT_DEVICE TileWalk(const GemmTiling& tiling) : tiling_(tiling) {}

  TT_DEVICE u32 splits() const { return kPair == 1 ? tiling_.splits : 1; }
  TT_DEVICE int split() const { return kPair == 1 ? ptx::cluster_rank() : 0; }
  TT_DEVICE int first_step() const { return split() * tiling_.split_steps; }
  TT_DEVICE int end_step() const {
    return smaller(first_step() + tiling_.split_steps, tiling_.steps);
  }

  TT_DEVICE void for_each(auto visit) const {
    const u32 tiles = tiling_.feature_tiles * tiling_.token_tiles;
    const u32 group_tiles = tiling_.group * tiling_.feature_tiles;
#pragma unroll 1
    for (u32 tile = ptx::cluster_index(); tile < tiles; tile += ptx::cluster_count()) {
      const u32 first = tile / group_tiles * tiling_.group;
      const u32 size = smaller(tiling_.group, tiling_.token_tiles - first);
      const u32 rest = tile % group_tiles;
      visit(TileCorner{static_cast<int>(rest / size * kPair + blockIdx.x % kPair) * kTileFeatures,
                       static_cast<int>(first + rest % size) * tiling_.tile_tokens});
    }
  }

 private:
  const GemmTiling& tiling_;
};

// Loads a tile of activations in two halves, which start `distance` rows apart. Each block of a
// pair fetches one half for both.
template <int kPair, class Tile>
TT_DEVICE void load_halves(Tile& tile, const TensorMap& map, ptx::BoxCorner corner, int distance,
                           ptx::Mbarrier& loaded) {
  const auto address = [&](int half) {
    return ptx::shared_address(&tile) + half * sizeof(Tile) / 2;
  };
  const auto at = [&](int half) {
    return ptx::BoxCorner{corner.column, corner.row + half * distance};
  };
  if constexpr (kPair == 1) {
    ptx::tma_load(address(0), map, at(0), loaded);
    ptx::tma_load(address(1), map, at(1), loaded);
  } else {
    const int half = ptx::cluster_rank();
    ptx::tma_multicast<kPair>(address(half), map, at(half), loaded);
  }
}

}  // namespace truetile::kernels::sm90
