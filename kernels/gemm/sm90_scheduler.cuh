// The tile scheduler of Hopper's wide and FP8 GEMM kernels. In a long GEMM clusters draw their
// tiles from a counter, so SMs that another kernel holds cost only their share. A short one takes
// them at a fixed stride, which spares a CUDA graph the memset of that counter.
#pragma once

#include "core/sm90_pipeline.cuh"
#include "core/tile_scheduler.cuh"
#include "gemm/params.hpp"

namespace truetile::kernels::sm90 {

struct TileCorner {
  int row;
  int column;
};

// What a tile loads of an operand. The second CTA of a pair can lie past the last tile, and then
// loads that one.
struct OperandBox {
  const TensorMap* map;
  int start;
  int size;
  int batch = 0;

  TT_DEVICE OperandBox(const OperandMaps& maps, int first, int whole_size) {
    const bool last = maps.last_size > 0 && first >= maps.last_start;
    map = last ? &maps.last : &maps.whole;
    start = last ? maps.last_start : first;
    size = last ? maps.last_size : whole_size;
  }

  TT_DEVICE void load(const void* tile, int depth, ptx::Mbarrier& loaded, auto... policy) const {
    ptx::tma_load(ptx::shared_address(tile), *map, {depth, start, 0, batch}, loaded, policy...);
  }
};

// The feature at a `place` along the tiles' side of features.
template <GemmConfig kConfig>
TT_DEVICE int feature_at(const GemmParams& params, int place) {
  if constexpr (!kConfig.grouped) return place;
  return params.groups.gating.feature_at(place, kConfig.gate_run(), params.result.features);
}

// A cluster is either a pair of CTAs with the same columns, or one CTA for each split of K.
template <GemmConfig kConfig>
class DenseTileScheduler {
  static constexpr int kPair = kConfig.cluster_size;
  static constexpr int kSlots = 2;

 public:
  using Tile = TileCorner;

  struct Shared {
    Pipeline<kSlots> pipeline;
    u32 tiles[kSlots];
    DynamicScheduler<kPair> dynamic;

    // The consumers follow, and so many threads of the producer warpgroup.
    TT_DEVICE void init(int following_producers) {
      pipeline.init(kConfig.warpgroups * kWarpgroupThreads + following_producers);
      dynamic.init();
    }
  };

  TT_DEVICE DenseTileScheduler(const GemmParams& params, Shared& shared)
      : params_(params), tiling_(params.tiling), shared_(shared) {}

  TT_DEVICE const GemmResult& result(Tile) const { return params_.result; }
  TT_DEVICE const BlockMatrix& weights(Tile) const { return params_.weights; }
  TT_DEVICE OperandBox row_box(Tile tile) const { return {params_.rows, tile.row, kConfig.rows()}; }

  TT_DEVICE void load_weights(const OperandBox& box, const void* tile, int step, int bytes,
                              ptx::Mbarrier& loaded) const {
    box.load(tile, step * bytes, loaded);
  }

  TT_DEVICE u32 splits() const { return kPair == 1 ? tiling_.splits : 1; }
  TT_DEVICE int split() const { return kPair == 1 ? ptx::cluster_rank() : 0; }
  TT_DEVICE int first_step() const { return split() * tiling_.split_steps; }
  TT_DEVICE int end_step() const { return min(first_step() + tiling_.split_steps, tiling_.steps); }

  // Asks the L2 cache for the CTA's first weights, which is harmless while the kernel before may
  // still write them. More steps would hold up the loads behind them.
  TT_DEVICE void prefetch_weights() const {
    constexpr int kSteps =
        kConfig.kernel == Gemm::wide || kConfig.kernel == Gemm::by_column ? 2 : 0;
    const int step = first_step() + ptx::lane();
    if (ptx::lane() < kSteps && step < end_step()) {
      const OperandBox box = row_box(corner_of(ptx::cluster_index()));
      ptx::tma_prefetch(*box.map, {step * step_bytes(kConfig.format), box.start});
    }
    __syncwarp();
  }

  // By the one thread that draws the tiles. It must be the role that runs furthest ahead.
  TT_DEVICE void lead(auto visit) const {
    shared_.dynamic.first(tiles());
    for_each([&](Tile tile) { visit(tile, [](int) {}); },
             [&](PipelineState<kSlots>& state) {
               const u32 tile = shared_.dynamic.next(shared_.dynamic.fetch(tiling_.counter));
               state.wait_until_empty();
               shared_.tiles[state.stage()] = tile;
               state.full().arrive();
               return tile;
             });
  }

  template <bool kWholeWarp = true>
  TT_DEVICE void follow(auto visit) const {
    for_each(visit, [&](PipelineState<kSlots>& state) {
      state.wait_until_full();
      const u32 tile = shared_.tiles[state.stage()];
      state.empty().arrive();
      return kWholeWarp ? ptx::uniform(tile) : tile;
    });
  }

  // By the consumers.
  TT_DEVICE void serve(auto visit) const { follow(visit); }

 private:
  TT_DEVICE u32 tiles() const { return tiling_.row_tiles * tiling_.column_tiles; }

  TT_DEVICE TileCorner corner_of(u32 tile) const {
    const u32 group_tiles = tiling_.group * tiling_.row_tiles;
    const u32 first = tile / group_tiles * tiling_.group;
    const u32 size = min(tiling_.group, tiling_.column_tiles - first);
    const u32 rest = tile % group_tiles;
    return {static_cast<int>(rest / size * kPair + blockIdx.x % kPair) * kConfig.rows(),
            static_cast<int>(first + rest % size) * tiling_.tile_columns};
  }

  TT_DEVICE void for_each(auto visit, auto draw) const {
    PipelineState<kSlots> state(shared_.pipeline);
#pragma unroll 1
    for (u32 tile = ptx::cluster_index(); tile < tiles(); state.advance()) {
      visit(corner_of(tile));
      tile = tiling_.counter == nullptr ? tile + ptx::cluster_count() : draw(state);
    }
  }

  const GemmParams& params_;
  const GemmTiling& tiling_;
  Shared& shared_;
};

TT_DEVICE void prefetch_maps(const OperandMaps& maps) {
  if (maps.last_size == 0 || maps.last_start > 0) ptx::prefetch_map(maps.whole);
  if (maps.last_size > 0) ptx::prefetch_map(maps.last);
}

// Loads 128 bytes of each of a tile's columns. Each CTA of a pair fetches half of them for both.
template <GemmConfig kConfig>
TT_DEVICE void load_columns(const GemmParams& params, const OperandBox& box, void* tile, int depth,
                            ptx::Mbarrier& loaded) {
  constexpr int kHalf = kConfig.columns / 2;
  const bool two_terms = params.tiling.tile_columns == kHalf;
  const auto address = [&](int half) { return ptx::shared_address(tile) + half * kHalf * 128; };
  const auto at = [&](int half) {
    return ptx::BoxCorner{depth, box.start + half * (two_terms ? params.result.tokens : kHalf)};
  };
  if constexpr (kConfig.cluster_size == 2) {
    const int half = ptx::cluster_rank();
    ptx::tma_multicast<2>(address(half), *box.map, at(half), loaded);
  } else {
    box.load(tile, depth, loaded);
    if (two_terms) ptx::tma_load(address(1), *box.map, at(1), loaded);
  }
}

}  // namespace truetile::kernels::sm90
