// Attention forward for Hopper: persistent and warp-specialised.
//
// Roles
//   Producer   one thread of warpgroup 0. Draws tiles, describes them to the consumers, and loads
//              Q, K and V by TMA. In a cluster of two it loads half of each K and V block for both.
//   Consumers  two or three warpgroups with 64 queries each. They share K and V but nothing else:
//              each has its own Q, skips the key blocks it cannot see, and writes its own rows.
//
// Barriers
//   q_ring[w]       one stage, full and empty: consumer w's Q and its description of the tile
//   k_ring, v_ring  `stages` each, apart so that K is freed a product earlier than V
//   turns           named barriers that pass the right to issue products round the consumers
//   mailbox         carries a drawn tile from a cluster's first block to its second
//
// Budgets
//   Shared memory   Q, the K and V stages, and staging for O in what is left: see shared_bytes()
//   Registers       S (keys / 2) + P (keys / 4) + O (value_dim / 2), and Q (head_dim / 4) where it
//                   fits: at most 200 of 232 with two consumers, 132 of 160 with three
#pragma once

#include "common/mask.cuh"
#include "common/scores.cuh"
#include "common/softmax.cuh"
#include "sm90/attention_forward.hpp"
#include "sm90/ring.cuh"
#include "sm90/store.cuh"
#include "sm90/tile_queue.cuh"
#include "sm90/turns.cuh"

namespace truetile::kernels::sm90 {

template <ForwardConfig kConfig>
struct AttentionForward {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kWarpgroups = kConfig.warpgroups;
  static constexpr int kKeys = kConfig.block_keys;
  static constexpr int kStages = kConfig.stages;
  static constexpr int kBlocks = kConfig.cluster_blocks;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr int kValueDim = kConfig.value_dim;
  static constexpr int kStagingPanelColumns = kConfig.staging_panel_columns();
  static constexpr int kStagingPanels = kConfig.staging_columns / kStagingPanelColumns;

  using Staging = SharedTile<kWarpRows, kStagingPanelColumns>[larger(kStagingPanels, 1)];
  using KeyValueCursor = RingCursor<kStages, kBlocks>;

  // One warpgroup's part of a tile. The cluster's key blocks are walked from `first_key` down.
  struct alignas(16) Work {
    int batch;
    int head;
    int row;
    int first_key;
    int key_blocks;  // negative when no tile is left
  };

  struct Shared {
    SharedTile<kWarpgroupRows, kHeadDim> q[kWarpgroups];
    SharedTile<kKeys, kHeadDim> k[kStages];
    SharedTile<kKeys, kValueDim> v[kStages];
    RingBarriers<1> q_ring[kWarpgroups];  // guards `work` too
    RingBarriers<kStages, kBlocks> k_ring;
    RingBarriers<kStages, kBlocks> v_ring;
    TileMailbox mailbox;
    Work work[kWarpgroups];

    // Follows the struct, because a configuration may have no room for it.
    TT_DEVICE Staging& staging(int warp) { return reinterpret_cast<Staging*>(this + 1)[warp]; }
  };
  static_assert(sizeof(Shared) + (kStagingPanels > 0) * 4 * kWarpgroups * sizeof(Staging) ==
                kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);

  class Producer {
   public:
    TT_DEVICE Producer(const ForwardParams& params, Shared& shared)
        : params_(params),
          shared_(shared),
          queue_(params.tile_counter, params.order.tiles, shared.mailbox),
          keys_(shared.k_ring),
          values_(shared.v_ring) {}

    TT_DEVICE void run() {
      for (u32 index = queue_.first(); index < params_.order.tiles; index = queue_.next()) {
        load_tile(describe(params_.order.at(index)));
      }
      hand_out({.key_blocks = -1});
    }

   private:
    // Tiles are counted from the end of the sequence, so a partial one holds the first rows, which
    // see the fewest keys. Key blocks start at the first visible key, so none is wasted on
    // alignment.
    TT_DEVICE Work describe(QueryTile tile) const {
      const int end = round_up(params_.band.queries, kWarpgroupRows) -
                      tile.from_end * kConfig.cluster_queries();
      const Range rows = {end - kConfig.cluster_queries(), end};
      const Range keys = params_.band.keys_seen_by_any(rows);
      const int key_blocks = ceil_div<u32>(keys.size(), kKeys);
      const int rank = kBlocks == 1 ? 0 : ptx::cluster_rank();
      return {.batch = tile.batch,
              .head = tile.head,
              .row = rows.begin + rank * kConfig.block_queries(),
              .first_key = keys.begin + (key_blocks - 1) * kKeys,
              .key_blocks = key_blocks};
    }

    // Loads are issued in the order in which their buffers come free.
    TT_DEVICE void load_tile(const Work& work) {
      if (work.key_blocks == 0) {
        queue_.draw();
        hand_out(work);
        return;
      }
      const int kv_head = work.head / params_.heads_per_kv_head;
      ptx::BoxCorner corner = {.row = work.first_key, .head = kv_head, .batch = work.batch};
      load(shared_.k, keys_, params_.k, corner);
      hand_out(work);
      // Drawing late keeps the blocks level; this is just early enough to hide the round trip.
      const int draw_at = smaller(work.key_blocks, 2);
#pragma unroll 1
      for (int left = work.key_blocks; left > 0; --left) {
        const ptx::BoxCorner previous = corner;
        corner.row -= kKeys;
        if (left == draw_at) queue_.draw();
        if (left > 1) load(shared_.k, keys_, params_.k, corner);
        load(shared_.v, values_, params_.v, previous);
      }
    }

    template <class Tile>
    static TT_DEVICE void load(Tile (&stages)[kStages], KeyValueCursor& cursor,
                               const TensorMap& map, ptx::BoxCorner corner) {
      cursor.wait_until_empty();
      stages[cursor.stage()].template load<kBlocks>(map, corner, cursor.full());
      cursor.advance();
    }

    TT_DEVICE void hand_out(const Work& work) {
      handed_out_ ^= 1;
#pragma unroll
      for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
        RingBarriers<1>& ring = shared_.q_ring[warpgroup];
        const ptx::BoxCorner corner = {
            .row = work.row + warpgroup * kWarpgroupRows, .head = work.head, .batch = work.batch};
        ring.empty[0].wait(handed_out_);
        shared_.work[warpgroup] = work;
        shared_.work[warpgroup].row = corner.row;
        if (work.key_blocks > 0) {
          shared_.q[warpgroup].load(params_.q, corner, ring.full[0]);
        } else {
          ring.full[0].arrive();
        }
      }
    }

    const ForwardParams& params_;
    Shared& shared_;
    TileQueue<kBlocks> queue_;
    KeyValueCursor keys_;
    KeyValueCursor values_;
    u32 handed_out_ = 0;
  };

  class Consumer {
   public:
    TT_DEVICE Consumer(const ForwardParams& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          warp_(warp),
          turns_(warp / 4),
          queries_(shared.q_ring[warp / 4]),
          keys_(shared.k_ring),
          values_(shared.v_ring) {}

    TT_DEVICE void run() {
      for (Work work = receive(); work.key_blocks >= 0; work = receive()) {
        const Range own = own_blocks(work);
        OnlineSoftmax softmax(params_.scores.to_log2);
        Accumulator<kValueDim> output = {};
        skip(own.begin);
        if (own.empty()) {
          turns_.take();
          turns_.pass();
          turns_.sync_warpgroup();
          queries_.release_and_advance();
        } else {
          attend(work, own, softmax, output);
        }
        write(work, softmax.finish(), output);
        skip(work.key_blocks - own.end);
      }
      if constexpr (kStagingPanels > 0) ptx::wait_for_store_reads<0>();
    }

   private:
    TT_DEVICE int warpgroup() const { return warp_ / 4; }
    TT_DEVICE int first_row_of_warp() const { return warp_ % 4 * kWarpRows; }

    TT_DEVICE Work receive() const {
      queries_.wait_until_full();
      const Work work = shared_.work[warpgroup()];
      return {.batch = ptx::uniform(work.batch),
              .head = ptx::uniform(work.head),
              .row = ptx::uniform(work.row),
              .first_key = ptx::uniform(work.first_key),
              .key_blocks = ptx::uniform(work.key_blocks)};
    }

    // The steps of the cluster's walk whose keys this warpgroup can see.
    TT_DEVICE Range own_blocks(const Work& work) const {
      const Range keys = params_.band.keys_seen_by_any({work.row, work.row + kWarpgroupRows});
      if (keys.empty()) return {};
      const u32 top = work.first_key + kKeys;
      return {static_cast<int>((top - keys.end) / kKeys),
              static_cast<int>(ceil_div<u32>(top - keys.begin, kKeys))};
    }

    // Lets key blocks go by that only other warpgroups need. The turn is passed before waiting,
    // since the producer may be waiting for a stage that a later warpgroup frees in its turn.
    TT_DEVICE void skip(int blocks) {
#pragma unroll 1
      for (; blocks > 0; --blocks) {
        turns_.take();
        turns_.pass();
        keys_.wait_until_full();
        values_.wait_until_full();
        turns_.sync_warpgroup();
        keys_.release_and_advance();
        values_.release_and_advance();
      }
    }

    // Takes one turn more than there are blocks: each turn starts Q K^T for one block and P V for
    // the block before.
    TT_DEVICE void attend(const Work& work, Range blocks, OnlineSoftmax& softmax,
                          Accumulator<kValueDim>& output) {
      const int warp_row = work.row + first_row_of_warp();
      const BandMask mask(params_.band, {work.row, work.row + kWarpgroupRows}, warp_row);
      const ScoreModifier<kConfig.softcap, kConfig.alibi> modifier(
          params_.scores, work.batch, work.head, params_.band.position(warp_row));
      const int last_key = work.first_key - (blocks.end - 1) * kKeys;
      int key = work.first_key - blocks.begin * kKeys;

      Operand<kHeadDim> q;
      Accumulator<kKeys> scores;
      Operand<kKeys> weights;

      const auto start_scores = [&] {
        const auto& k = shared_.k[keys_.stage()];
        if constexpr (kConfig.q_in_registers) {
          start_product_transposed<kElement>(scores, q, k);
        } else {
          start_product_transposed<kElement>(scores, shared_.q[warpgroup()], k);
        }
      };
      const auto weigh_scores = [&](bool first_block) {
        keys_.release_and_advance();
        if (kConfig.q_in_registers ? first_block : key == last_key) queries_.release_and_advance();
        modifier.apply(scores, key);
        mask.apply(scores, key);
        softmax.absorb(scores);
      };
      const auto start_output = [&] {
        values_.wait_until_full();
        start_accumulating<kElement>(output, weights, shared_.v[values_.stage()]);
      };
      const auto finish_output = [&] {
        finish_product<0>(output);
        ptx::pin(weights.slices);
        values_.release_and_advance();
      };

      if constexpr (kConfig.q_in_registers) {
        shared_.q[warpgroup()].read_into(q, first_row_of_warp());
      }
      keys_.wait_until_full();
      turns_.take();
      start_scores();
      turns_.pass();
      finish_product<0>(scores);
      weigh_scores(true);
      scores.template round_into<kElement>(weights);

#pragma unroll 1
      while (key != last_key) {
        key -= kKeys;
        keys_.wait_until_full();
        turns_.take();
        start_scores();
        start_output();
        turns_.pass();
        finish_product<1>(scores);
        weigh_scores(false);
        // ptxas lifts this wait above the exponentials and interleaves them with what follows.
        // Holding it down measures 4% slower: the other warpgroups fill the tensor cores anyway.
        finish_output();
        scores.template round_into<kElement>(weights);
        softmax.template rescale<kConfig.lazy_rescale>(output);
      }

      turns_.take();
      start_output();
      turns_.pass();
      finish_output();
    }

    TT_DEVICE void write(const Work& work, RowTotals totals, Accumulator<kValueDim>& output) {
      const int row = work.row + first_row_of_warp();
      const int valid_rows = params_.band.queries - row;
      if (row < 0 || valid_rows <= 0) return;

      if (params_.sinks.data != nullptr) {
        totals.add_sink(lookup(params_.sinks, work.batch, work.head));
      }
      Operand<kValueDim> result;
      output.scale_rows(totals.normalizer);
      output.template round_into<kElement>(result);
      if constexpr (kStagingPanels > 0) {
        store_staged(result, shared_.staging(warp_), params_.out,
                     {.row = row, .head = work.head, .batch = work.batch});
      } else {
        u16* const first_row = params_.out_data + work.batch * params_.out_batch_stride +
                               work.head * params_.out_head_stride + row * params_.out_row_stride;
        store_direct(result, first_row, params_.out_row_stride, valid_rows, params_.out_columns);
      }

      // The first two lanes of each four write one of their two rows each.
      const int own_row = ptx::lane() % 4;
      if (params_.lse != nullptr && own_row < kThreadRows && fragment_row(own_row) < valid_rows) {
        const i64 head = static_cast<i64>(work.batch) * params_.order.heads + work.head;
        params_.lse[head * params_.band.queries + row + fragment_row(own_row)] =
            own_row == 0 ? totals.lse[0] : totals.lse[1];
      }
    }

    const ForwardParams& params_;
    Shared& shared_;
    int warp_;  // counted from the first consumer
    Turns<kWarpgroups> turns_;
    RingCursor<1> queries_;
    KeyValueCursor keys_;
    KeyValueCursor values_;
  };

  static TT_DEVICE void run(const ForwardParams& params) {
    extern __shared__ __align__(1024) unsigned char shared_memory[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);

    if (warp == 0 && ptx::elect_one()) {
      ptx::prefetch_map(params.q);
      ptx::prefetch_map(params.k);
      ptx::prefetch_map(params.v);
      for (auto& ring : shared.q_ring) ring.init(1);
      shared.k_ring.init(kWarpgroups);
      shared.v_ring.init(kWarpgroups);
      shared.mailbox.init();
      ptx::fence_barrier_init();
    }
    if constexpr (kBlocks == 1) {
      __syncthreads();
    } else {
      ptx::cluster_sync();
    }
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();

    if (warp < 4) {
      ptx::shrink_registers<kConfig.producer_registers()>();
      if (warp == 0 && ptx::elect_one()) Producer(params, shared).run();
    } else {
      ptx::grow_registers<kConfig.consumer_registers()>();
      Consumer(params, shared, warp - 4).run();
    }
    // A block must outlive its peer's arrivals on its barriers.
    if constexpr (kBlocks > 1) ptx::cluster_sync();
  }
};

}  // namespace truetile::kernels::sm90
