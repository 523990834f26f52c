// Which tiles of the product a block works on.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/gemm/config.hpp"

namespace truetile::kernels::sm90 {

struct TileCorner {
  int feature;
  int token;
};

// A cluster is `splits` pairs, or single blocks, each with its own part of K. The two blocks of a
// pair have the same tokens.
template <int kPair>
class TileWalk {
 public:
  TT_DEVICE TileWalk(const GemmTiling& tiling, bool wanted)
      : tiling_(tiling), tiles_(wanted ? tiling.feature_tiles * tiling.token_tiles : 0) {}

  TT_DEVICE int place_in_pair() const { return blockIdx.x % kPair; }
  TT_DEVICE int split() const { return blockIdx.x / kPair % tiling_.splits; }
  TT_DEVICE int first_of_pair() const { return split() * kPair; }
  TT_DEVICE int first_step() const { return split() * tiling_.steps / tiling_.splits; }
  TT_DEVICE int end_step() const { return (split() + 1) * tiling_.steps / tiling_.splits; }

  TT_DEVICE void for_each(auto visit) const {
    const u32 cluster = kPair * tiling_.splits;
    for (u32 tile = blockIdx.x / cluster; tile < tiles_; tile += gridDim.x / cluster) {
      const u32 group_tiles = tiling_.group * tiling_.feature_tiles;
      const u32 first = tile / group_tiles * tiling_.group;
      const u32 size = smaller(tiling_.group, tiling_.token_tiles - first);
      const u32 rest = tile % group_tiles;
      visit(TileCorner{static_cast<int>(rest / size * kPair + place_in_pair()) * kTileFeatures,
                       static_cast<int>(first + rest % size) * tiling_.tile_tokens});
    }
  }

  // Loads a tile of activations in two halves, which start `distance` rows apart. Each block of a
  // pair fetches one half for both.
  template <class Tile>
  TT_DEVICE void load_halves(Tile& tile, const TensorMap& map, ptx::BoxCorner corner, int distance,
                             ptx::Mbarrier& loaded) const {
    const auto address = [&](int half) { return ptx::shared_address(&tile) + half * sizeof(Tile) / 2; };
    const auto at = [&](int half) { return ptx::BoxCorner{corner.column, corner.row + half * distance}; };
    if constexpr (kPair == 1) {
      ptx::tma_load(address(0), map, at(0), loaded);
      ptx::tma_load(address(1), map, at(1), loaded);
    } else {
      const int half = place_in_pair();
      ptx::tma_multicast<kPair>(address(half), map, at(half), loaded, first_of_pair());
    }
  }

 private:
  const GemmTiling& tiling_;
  u32 tiles_;
};

}  // namespace truetile::kernels::sm90
