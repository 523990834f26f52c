// What makes Hopper's GEMM kernels grouped (groups.hpp): a scheduler that takes tiles from the
// table of blocks, a loader that can gather tokens, and MMAs that are only as wide as a block.
#pragma once

#include "gemm/groups.cuh"
#include "gemm/sm90_scheduler.cuh"

namespace truetile::kernels::sm90 {

// Its features count within the expert, and its tokens within the whole result.
struct ExpertTile : TileCorner {
  int expert;
  int end;  // of the tokens; negative when no tile is left
  Range depth;
};

// Tiles differ in cost, so they are drawn from a counter. Narrow ones go to as few CTAs as keep the
// waves as few, so that all finish together. Half the CTAs may draw from the table's end, which
// runs a large expert that the tensor cores bound beside small ones that memory bounds.
//
// Giving each partition of the L2 cache its own end gains only 1% on an H100, and prefetching the
// weights nothing.
template <GemmConfig kConfig>
class GroupTileScheduler {
  static constexpr int kPair = kConfig.cluster_size;
  static constexpr int kSlots = 2;
  static constexpr bool kByBlock = kConfig.kernel == Gemm::by_block;
  static constexpr int kFeatures = kByBlock ? kConfig.columns : kConfig.rows();
  static_assert(kConfig.warpgroups == 2 && (kPair == 1 || kConfig.kernel == Gemm::plain));

 public:
  using Tile = ExpertTile;

  struct Shared {
    Pipeline<kSlots> pipeline;
    Tile tiles[kSlots];
    DynamicScheduler<kPair> dynamic;
    alignas(16) int sources[kConfig.tokens()];  // the loader's

    TT_DEVICE void init(int following_producers) {
      pipeline.init(kConfig.warpgroups * kWarpgroupThreads + following_producers);
      dynamic.init();
    }
  };

  TT_DEVICE GroupTileScheduler(const GemmParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  TT_DEVICE int first_step() const { return 0; }
  TT_DEVICE int end_step() const { return params_.tiling.steps; }
  TT_DEVICE int* sources() const { return shared_.sources; }
  TT_DEVICE void prefetch_weights() const {}  // whose they are is not yet known

  TT_DEVICE GemmResult result(const Tile& tile) const {
    return result_of(params_.result, params_.groups, tile.expert, tile.end);
  }
  TT_DEVICE BlockMatrix weights(const Tile& tile) const {
    return weights_of(params_.weights, params_.groups, tile.expert);
  }

  // In the map of gated weights, a batch is a run of gates and their ups.
  TT_DEVICE OperandBox row_box(const Tile& tile) const {
    OperandBox box(params_.rows, tile.row, kConfig.rows());
    box.batch = tile.expert * params_.expert_batches;
    if (params_.groups.gating.exists()) {
      box.batch += tile.row / (2 * kConfig.gate_run());
      box.start = 0;
    }
    return box;
  }

  // Where a row's first line is the last of the row before, it must outlast the tile's other lines.
  TT_DEVICE void load_weights(const OperandBox& box, const void* tile, int step, int bytes,
                              ptx::Mbarrier& loaded) const {
    if constexpr (kConfig.is_narrow()) {
      const bool straddles = params_.weight_lines == Lines::shared_by_rows;
      ptx::EvictionPolicy policy(params_.weight_lines == Lines::read_once ||
                                 (straddles && step + 1 == end_step()));
      if (straddles && step == 0 && end_step() > 1) policy = ptx::EvictionPolicy::last();
      box.load(tile, step * bytes, loaded, policy);
    } else {
      box.load(tile, step * bytes, loaded);
    }
  }

  // By the one thread that draws the tiles. It must be the role that runs furthest ahead.
  // `visit(tile, look_ahead)` calls the latter in each step, with the steps that are left.
  TT_DEVICE void lead(auto visit) const {
    constexpr int kFetchAt = 4;  // late keeps the CTAs level; this hides the two round trips
    constexpr int kLookUpAt = 2;
    const Groups& groups = params_.groups;
    u32 index = ptx::cluster_index();
    RowBlock block = groups.table->blocks()[index / groups.block_tiles()];
    const u32 tiles = groups.table->count * groups.block_tiles();
    const u32 clusters = ptx::cluster_count();
    const u32 busy =
        kConfig.is_narrow() ? ceil_div(tiles, ::max(ceil_div(tiles, clusters), 1U)) : clusters;
    const bool from_back = params_.from_both_ends && index % 2 == 1;
    shared_.dynamic.first(tiles);
    if (index >= busy) index = tiles;
#pragma unroll 1
    for (PipelineState<kSlots> state(shared_.pipeline);; state.advance()) {
      const Tile tile = index < tiles ? tile_of(groups.tile_of(index, block)) : Tile{.end = -1};
      state.wait_until_empty();
      shared_.tiles[state.stage()] = tile;
      state.full().arrive();
      if (tile.end < 0) return;
      int next_at = kFetchAt;
      u64 drawn = 0;
      const auto look_ahead = [&](int left) {
        if (left > next_at) return;
        if (next_at == kFetchAt) {
          if (blockIdx.x % kPair == 0)
            drawn = atomicAdd(&groups.table->drawn, u64{1} << 32 * from_back);
          next_at = kLookUpAt;
          return;
        }
        const u32 front = busy + static_cast<u32>(drawn);
        const u32 back = drawn >> 32;
        index = shared_.dynamic.share(front + back >= tiles ? tiles
                                      : from_back           ? tiles - 1 - back
                                                            : front);
        if (index < tiles) block = groups.table->blocks()[index / groups.block_tiles()];
        next_at = -1;
      };
      if (tile.expert >= 0) visit(tile, look_ahead);
      while (next_at >= 0) look_ahead(0);
    }
  }

  template <bool kWholeWarp = true>
  TT_DEVICE void follow(auto visit, auto... without_expert) const {
#pragma unroll 1
    for (PipelineState<kSlots> state(shared_.pipeline);; state.advance()) {
      state.wait_until_full();
      Tile tile = shared_.tiles[state.stage()];
      state.empty().arrive();
      if constexpr (kWholeWarp) {
        tile = {{ptx::uniform(tile.row), ptx::uniform(tile.column)},
                ptx::uniform(tile.expert),
                ptx::uniform(tile.end),
                {0, kConfig.transposed == Transposed::both ? ptx::uniform(tile.depth.size()) : 0}};
      }
      if (tile.end < 0) return;
      tile.expert >= 0 ? visit(tile) : (without_expert(tile), ...);
    }
  }

  // By the consumers.
  TT_DEVICE void serve(auto visit) const {
    follow(visit, [&](const Tile& tile) {
      const int feature = kByBlock ? tile.column : tile.row;
      fill_tile(params_.result, params_.groups, tile.expert,
                {kByBlock ? tile.row : tile.column, tile.end}, {feature, feature + kFeatures},
                threadIdx.x / kWarpThreads - 4, 4 * kConfig.warpgroups);
    });
  }

 private:
  // The CTAs of a pair have the same columns.
  static TT_DEVICE Tile tile_of(const GroupTile& tile) {
    if constexpr (kByBlock)
      return {{tile.tokens.begin, tile.feature_tile * kFeatures}, tile.expert, tile.tokens.end};
    return {{(tile.feature_tile * kPair + static_cast<int>(blockIdx.x % kPair)) * kFeatures,
             tile.tokens.begin},
            tile.expert,
            tile.tokens.end,
            tile.depth};
  }

  const GemmParams& params_;
  Shared& shared_;
};

template <GemmConfig kConfig>
using GemmTileScheduler =
    conditional_t<kConfig.grouped, GroupTileScheduler<kConfig>, DenseTileScheduler<kConfig>>;

// The CTAs of a pair take turns to fetch the boxes that both need.
template <int kPair>
TT_DEVICE void load_shared_box(int turn, u32 destination, const TensorMap& map, ptx::BoxCorner at,
                               ptx::Mbarrier& loaded) {
  if constexpr (kPair == 1) {
    ptx::tma_load(destination, map, at, loaded);
  } else if (turn % kPair == ptx::cluster_rank()) {
    ptx::tma_multicast<kPair>(destination, map, at, loaded);
  }
}

// Loads a tile's tokens in panels of 128 bytes, from warp 1 on. Rows that lie together come by TMA,
// a granule at a time. Others are gathered by `kGatherers` warps. The rest of a stage keeps what it
// held, which reaches only sums that are not written.
template <GemmConfig kConfig, int kGatherers>
class TokenLoader {
  static constexpr bool kByBlock = kConfig.kernel == Gemm::by_block;
  static constexpr int kRowBytes = 128;

 public:
  static constexpr int kWarps = kGatherers;

  // That arrive on a stage.
  static TT_DEVICE int threads(const GemmParams& params) {
    return gathers(params) ? kWarps * kWarpThreads : 1;
  }

  // By a consumer, between a stage's arrival and its MMAs.
  static TT_DEVICE void fence(const GemmParams& params) {
    if constexpr (kConfig.can_gather()) ptx::fence_async_proxy(gathers(params));
  }

  // A stage has `kPanels`, and `panel_at(index)` finds those of all stages.
  template <int kPanels>
  static TT_DEVICE void run(const GemmParams& params, const auto& scheduler, auto& state,
                            int panels, auto panel_at) {
    const auto address = [&](int i) {
      return ptx::shared_address(panel_at(state.stage() * kPanels + i));
    };
    const auto for_each_stage = [&](auto load) {
#pragma unroll 1
      for (int panel = 0; panel < panels; panel += kPanels, state.advance()) {
        state.wait_until_empty();
        load(panel * kRowBytes);
      }
    };
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads) - 1;
    if (gathers(params)) {
      return scheduler.follow([&](const ExpertTile& tile) {
        const int rows = find_sources(params, tile, warp, scheduler.sources());
        for_each_stage([&](int byte) {
          gather<kPanels>(params.gathered, scheduler.sources(), rows, warp, byte, address);
          state.full().arrive_after_copies();
        });
      });
    }
    if (warp > 0) return;
    ptx::keep_one_lane();
    scheduler.template follow<false>([&](const ExpertTile& tile) {
      constexpr int kBoxBytes = kConfig.granule() * kRowBytes;
      const int boxes = ceil_div(tokens_of(tile).size(), kConfig.granule());
      for_each_stage([&](int byte) {
        state.full().arrive_expecting(kPanels * boxes * kBoxBytes);
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
#pragma unroll
          for (int i = 0; i < kPanels; ++i) {
            load_shared_box<kConfig.cluster_size>(
                box, address(i) + box * kBoxBytes, (kByBlock ? params.rows : params.columns).whole,
                {byte + i * kRowBytes, tokens_of(tile).begin + box * kConfig.granule()},
                state.full());
          }
        }
      });
    });
  }

 private:
  static constexpr int kRowLanes = kRowBytes / 16;
  static constexpr int kLaneRows = 4;
  static constexpr int kTurnRows = kWarpThreads / kRowLanes * kLaneRows;  // of a warp

  static TT_DEVICE bool gathers(const GemmParams& params) {
    return kConfig.can_gather() && params.gathered.data != nullptr;
  }

  static TT_DEVICE Range tokens_of(const ExpertTile& tile) {
    return {kByBlock ? tile.row : tile.column, tile.end};
  }

  // Notes where the warp's own rows of a stage come from, or -1. Returns the count of all rows.
  static TT_DEVICE int find_sources(const GemmParams& params, const ExpertTile& tile, int warp,
                                    int* sources) {
    const Range tokens = tokens_of(tile);
    const int term_rows = params.gathered.term_rows;
    const int rows = round_up(tokens.size() * (term_rows > 0 ? 2 : 1), kTurnRows);
    const int lane = ptx::fresh_lane();
    __syncwarp();
#pragma unroll 4
    for (int row = (warp + lane / kTurnRows * kWarps) * kTurnRows + lane % kTurnRows; row < rows;
         row += kWarps * kWarpThreads) {
      const int token = tokens.begin + (term_rows > 0 ? row / 16 * 8 + row % 8 : row);
      sources[row] =
          token < tokens.end ? params.groups.source_of(token) + row / 8 % 2 * term_rows : -1;
    }
    __syncwarp();
    return rows;
  }

  template <int kPanels>
  static TT_DEVICE void gather(const GatheredTokens& from, const int* sources, int rows, int warp,
                               int first_byte, auto address) {
    using Panel = SmemTile<Element::bfloat16, kTurnRows, kRowBytes / 2>;
    const int lane = ptx::fresh_lane();
    const int own_row = lane / kRowLanes * kLaneRows;
    const int byte = first_byte + lane % kRowLanes * 16;
    const u32 place = Panel::swizzled(own_row * kRowBytes + lane % kRowLanes * 16);
#pragma unroll 2
    for (int row = warp * kTurnRows; row < rows; row += kWarps * kTurnRows) {
      u32 own[kLaneRows];
      ptx::load_four_words(own, ptx::shared_address(sources + row + own_row));
#pragma unroll
      for (int j = 0; j < kLaneRows; ++j) {
        if (static_cast<int>(own[j]) < 0) continue;
        const u8* const source = from.data + byte + own[j] * from.row_bytes;
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          ptx::copy_chunk(address(i) + (row + j) * kRowBytes + (place ^ 16 * j),
                          source + i * kRowBytes, byte + i * kRowBytes < from.bytes);
        }
      }
    }
  }
};

template <int kRows, Element kElement, int kAllRows, int kColumns>
TT_DEVICE const auto& first_rows(const SmemTile<kElement, kAllRows, kColumns>& tile) {
  static_assert(SmemTile<kElement, kAllRows, kColumns>::kPanels == 1 || kRows == kAllRows);
  return reinterpret_cast<const SmemTile<kElement, kRows, kColumns>&>(tile);
}

// Calls `work` with sums of as many granules as hold the tile's tokens, and adds those to `sums`,
// which are zero. Were they the same registers, ptxas would serialise the wgmmas.
template <GemmConfig kConfig, int kWidth = kConfig.granule(), int kColumns>
TT_DEVICE void with_used_columns(const GemmParams& params, const auto& tile,
                                 Accumulator<kColumns>& sums, auto work) {
  if constexpr (!kConfig.grouped || kConfig.transposed == Transposed::both) {
    work(sums);
  } else if (kWidth == kColumns ||
             (tile.end - tile.column) << (params.tiling.tile_columns < kColumns) <= kWidth) {
    Accumulator<kWidth> used = {};
    work(used);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums.values[i] += used.values[i];
  } else if constexpr (kWidth < kColumns) {
    with_used_columns<kConfig, kWidth + kConfig.granule()>(params, tile, sums, work);
  }
}

}  // namespace truetile::kernels::sm90
