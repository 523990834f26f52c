// The indexer's scores for Hopper. The keys are the M of the MMA, and the heads of a few queries
// its N, so the sum over heads stays within four lanes. The tensor cores bound a prefill, and
// memory a decode.
//
// A work tile is up to `queries` neighbouring queries of one request. The key blocks of all work
// tiles are laid end to end and cut into even shares (stream-K). Scores are independent, so nothing
// is merged.
//
// Roles
// - Four producer warps take the blocks in turn, which hides their reads of the page table. The
//   first also loads Q.
// - Two consumers take 64 keys of each block. They ping-pong: one sums its heads under the other's
//   MMAs.
//
// Budgets
// - A consumer's registers hold the products (N / 2) and their weights (N / 4).
// - Shared memory holds two Q, eight blocks, and the keys that each query of the round sees.
#pragma once

#include "core/sm90_pipeline.cuh"
#include "core/sm90_tile.cuh"
#include "indexer/params.hpp"

namespace truetile::kernels::sm90 {

// Lives in shared memory. Every CTA works it out anew, which is quicker than a launch.
template <int kQueries>
class IndexerSchedule {
 public:
  struct WorkTile {
    int row;  // in the round
    int queries;
    int request;
    Range keys;  // that any query sees
    Range blocks;
  };

  // By all threads, which must then meet at a barrier.
  TT_DEVICE void make(const KeyScoresParams& params) {
    const int rows = params.round.size();
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
      const SeenKeys seen = params.seen.of(params.round.begin + row);
      keys[row] = seen.keys.size() < params.scores.fewest_keys ? Range{} : seen.keys;
      requests_[row] = seen.request;
      leads_[row] = seen.rank % kQueries == 0;
    }
    __syncthreads();
    for (int row = threadIdx.x; row < round_up(rows, kWarpThreads); row += blockDim.x) {
      const int blocks = row < rows && leads(row) ? tile_at(row, rows).blocks.size() : 0;
      ends_[row] = ptx::sum_so_far(blocks > 0 ? blocks + kOverhead : 0);
      if (ptx::lane() == kWarpThreads - 1) warp_costs_[row / kWarpThreads] = ends_[row];
    }
    __syncthreads();
    for (int row = threadIdx.x; row < round_up(rows, kWarpThreads); row += blockDim.x)
      ends_[row] += ptx::warp_sum(ptx::lane() < row / kWarpThreads ? warp_costs_[ptx::lane()] : 0);
  }

  // The CTA's parts of work tiles.
  TT_DEVICE void for_each(const KeyScoresParams& params, auto visit) const {
    const int rows = params.round.size();
    const int cost = ptx::uniform(ends_[rows - 1]);
    const int share = ceil_div<u32>(cost, gridDim.x);
    const int end = min(share * (blockIdx.x + 1), cost);
#pragma unroll 1
    for (int at = share * blockIdx.x; at < end;) {
      int row = 0;
#pragma unroll 1
      for (int step = kMostRoundQueries / 2; step > 0; step /= 2)
        row += row + step < rows && ends_[row + step - 1] <= at ? step : 0;
      WorkTile tile = tile_at(ptx::uniform(row), rows);
      const int tile_end = ptx::uniform(ends_[row]);
      tile.blocks = {ptx::uniform(max(tile.blocks.begin, tile.blocks.end - (tile_end - at))),
                     ptx::uniform(tile.blocks.end - max(tile_end - end, 0))};
      at = tile_end;
      if (!tile.blocks.empty()) visit(tile);
    }
  }

  Range keys[kMostRoundQueries];

 private:
  static constexpr int kOverhead = 2;  // what starting a work tile costs, in blocks

  TT_DEVICE bool leads(int row) const {
    return row == 0 || leads_[row] || requests_[row] != requests_[row - 1];
  }

  TT_DEVICE WorkTile tile_at(int row, int rows) const {
    WorkTile tile = {row, 0, requests_[row], {}};
#pragma unroll 1
    do {
      if (const Range own = keys[row + tile.queries]; !own.empty()) {
        tile.keys = {tile.keys.empty() ? own.begin : min(tile.keys.begin, own.begin),
                     max(tile.keys.end, own.end)};
      }
    } while (row + ++tile.queries < rows && !leads(row + tile.queries));
    tile.blocks = {tile.keys.begin / kIndexerKeys, ceil_div(tile.keys.end, kIndexerKeys)};
    return tile;
  }

  int requests_[kMostRoundQueries];
  int ends_[kMostRoundQueries];  // the cost of the work tiles up to this row's
  int warp_costs_[kMostRoundQueries / kWarpThreads];
  bool leads_[kMostRoundQueries];
};

template <KeyScoresConfig kConfig>
class KeyScores {
 public:
  static TT_DEVICE void run(const KeyScoresParams& params) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      ptx::prefetch_map(params.q_map);
      ptx::prefetch_map(params.k_map);
    }
    ptx::wait_for_previous_grid();
    shared.schedule.make(params);
    run_roles<kConfig>(
        [&] {
          shared.q_pipeline.init(kConfig.warpgroups);
          shared.k_pipeline.init(kConfig.warpgroups);
        },
        [&](int warp) { produce(params, shared, warp); },
        [&](int warp) { consume(params, shared, warp); });
  }

 private:
  static constexpr int kQueries = kConfig.queries;
  static constexpr int kColumns = kQueries * kConfig.heads;
  static constexpr int kOwnHeads = kConfig.heads / 4;
  static constexpr int kProducers = 4;
  static constexpr int kStages = 2 * kProducers;
  static constexpr int kLaneKeys = kIndexerKeys / kWarpThreads;

  using Schedule = IndexerSchedule<kQueries>;
  using WorkTile = typename Schedule::WorkTile;
  using Keys = SmemTile<Element::float8_e4m3, kIndexerKeys, kIndexerDim>;

  struct Shared {
    SmemTile<Element::float8_e4m3, kColumns, kIndexerDim> q[2];
    Keys k[kStages];
    float scales[kStages][kIndexerKeys];
    Schedule schedule;
    Pipeline<2> q_pipeline;
    Pipeline<kStages> k_pipeline;
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());

  static TT_DEVICE void produce(const KeyScoresParams& params, Shared& shared, int warp) {
    PipelineState<2> queries(shared.q_pipeline);
    PipelineState<kStages> keys(shared.k_pipeline);
    shared.schedule.for_each(params, [&](const WorkTile& tile) {
      if (warp == 0) {
        queries.wait_until_empty();
        if (ptx::elect_one()) {
          shared.q[queries.stage()].load(params.q_map, {.head = tile.row}, queries.full());
        }
        __syncwarp();
        queries.advance();
      }
#pragma unroll 1
      for (int block = tile.blocks.begin; block < tile.blocks.end; ++block, keys.advance()) {
        if (keys.count() % kProducers == warp) load_block(params, shared, tile, block, keys);
      }
    });
  }

  // A lane has four keys of one piece of a page. The nearest piece that is needed stands in for one
  // that is not. The keys of a page outside the pool get NaN for their scale.
  static TT_DEVICE void load_block(const KeyScoresParams& params, Shared& shared,
                                   const WorkTile& tile, int block, PipelineState<kStages>& keys) {
    const int row = ptx::lane() * kLaneKeys;
    const int in_piece = row & (params.piece_rows - 1);
    const u32 piece =
        clamp(block * kIndexerKeys + row, tile.keys.begin, tile.keys.end - 1) & -params.piece_rows;
    const u32 index = params.page_size.divide(piece);
    const int slot = piece - index * params.page_size.value;
    const int page = params.seen.page(tile.request, index);
    keys.wait_until_empty();
    float* const scales = shared.scales[keys.stage()] + row;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int own = min(slot + in_piece + i, params.page_size.value - 1);
      if (page < 0) {
        scales[i] = ptx::nan();
      } else {
        ptx::copy_word(
            scales + i,
            params.scales + page * params.scale_strides[0] + own * params.scale_strides[1],
            sizeof(float));
      }
    }
    keys.full().expect_copies();
    __syncwarp();
    if (row == 0) keys.full().arrive_expecting(Keys::kBytes);
    if (in_piece == 0) {
      ptx::tma_load(shared.k[keys.stage()].address() + Keys::row_offset(row), params.k_map,
                    {.row = slot, .batch = max(page, 0)}, keys.full(),
                    ptx::EvictionPolicy(kColumns <= kIndexerKeys));
    }
    __syncwarp();
  }

  static TT_DEVICE void consume(const KeyScoresParams& params, Shared& shared, int warp) {
    PipelineState<2> queries(shared.q_pipeline);
    PipelineState<kStages> keys(shared.k_pipeline);
    const PingPongBarrier<kConfig.warpgroups> ping_pong(warp / 4);
    const int row = warp * kWarpRows + fragment_row(ptx::lane() % 2);
    shared.schedule.for_each(params, [&](const WorkTile& tile) TT_INLINE {
      float weights[kQueries][kOwnHeads];
      read_weights(params, tile, weights);
      const Writer writer(params, shared, tile);
      queries.wait_until_full();
      keys.wait_until_full();
      float sums[kQueries][kThreadRows] = {};
      float scale = 0;
#pragma unroll 1
      for (int block = tile.blocks.begin; block < tile.blocks.end; ++block) {
        Accumulator<kColumns> products;
        const ptx::Descriptor k =
            descriptor_of(shared.k[keys.stage()]) + Keys::row_offset(warp / 4 * kWarpgroupRows);
        const ptx::Descriptor q = descriptor_of(shared.q[queries.stage()]);
        const float next_scale = shared.scales[keys.stage()][row];
        ping_pong.wait();
        ptx::wgmma_fence();
#pragma unroll
        for (int column = 0; column < kIndexerDim; column += 2 * kMmaDepth) {
          ptx::Wgmma<kColumns, Element::float8_e4m3>::template run<ptx::Major::k>(
              products.values, k + column, q + column, column > 0);
        }
        ptx::wgmma_commit();
        ping_pong.signal();
        ptx::Mbarrier& used = keys.empty();
        keys.advance();
        writer.write(block > tile.blocks.begin ? (block - 1) * kIndexerKeys + row : -1, sums,
                     scale);
        if (block + 1 < tile.blocks.end) keys.wait_until_full();
        scale = next_scale;
        wait_mma<0>(products);
        keys.release(used);
        products.for_each([&](float product, int own_row, int index) {
          float& sum = sums[index / kOwnHeads][own_row];
          sum = fmaf(ptx::relu(product), weights[index / kOwnHeads][index % kOwnHeads],
                     index % kOwnHeads > 0 ? sum : 0);
        });
      }
      writer.write((tile.blocks.end - 1) * kIndexerKeys + row, sums, scale);
      queries.release_and_advance();
    });
  }

  static TT_DEVICE void read_weights(const KeyScoresParams& params, const WorkTile& tile,
                                     float (&weights)[kQueries][kOwnHeads]) {
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const float* const own =
          params.weights +
          (params.round.begin + tile.row + min(query, tile.queries - 1)) * params.weight_strides[0];
#pragma unroll
      for (int i = 0; i < kOwnHeads; ++i) {
        const int head =
            fragment_column(ptx::fresh_lane()) + Accumulator<kColumns>::column_offset(i);
        weights[query][i] = head < params.heads ? __ldg(own + head * params.weight_strides[1]) : 0;
      }
    }
  }

  // Four lanes add their heads, and each is left with one key of half the queries. It has no
  // branch and reads no memory, so that it fits under an MMA.
  class Writer {
   public:
    TT_DEVICE Writer(const KeyScoresParams& params, const Shared& shared, const WorkTile& tile)
        : rows_(params.scores) {
      const int odd = ptx::fresh_lane() / 2 % 2;
      first_row_ = rows_.data + (tile.row + odd) * rows_.stride;
#pragma unroll
      for (int i = 0; i < kQueries / 2; ++i) {
        const Range seen =
            rows_.stored(shared.schedule.keys[tile.row + min(2 * i + odd, tile.queries - 1)]);
        first_key_[i] = seen.begin;
        keys_[i] = 2 * i + odd < tile.queries ? seen.size() : 0;
      }
    }

    TT_DEVICE void write(int key, const float (&sums)[kQueries][kThreadRows], float scale) const {
      const auto fold = [&](int bit, float low, float high) {
        const bool upper = threadIdx.x & bit;
        return (upper ? high : low) + ptx::exchange(upper ? low : high, bit);
      };
      float of_key[kQueries];
#pragma unroll
      for (int query = 0; query < kQueries; ++query)
        of_key[query] = fold(1, sums[query][0], sums[query][1]);
#pragma unroll
      for (int i = 0; i < kQueries / 2; ++i) {
        const u32 place = key - first_key_[i];
        ptx::store_float(first_row_ + 2 * i * rows_.stride + (rows_.from_start ? place : key),
                         fold(2, of_key[2 * i], of_key[2 * i + 1]) * scale, place < keys_[i]);
      }
    }

   private:
    const ScoreRows& rows_;
    float* first_row_;
    int first_key_[kQueries / 2];
    u32 keys_[kQueries / 2];
  };
};

}  // namespace truetile::kernels::sm90
