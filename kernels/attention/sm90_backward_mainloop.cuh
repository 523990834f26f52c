// What Hopper's backward kernels share. Each is persistent and warp-specialised. It keeps a tile of
// rows of two tensors resident, and streams blocks of the other two past it:
//
//   kernel         keeps               gives        GEMMs  serves
//   dQ             128 or 192 queries  dQ           3      beside either dKdV kernel
//   dKdV           128 keys            dK, dV       4      dims up to 128
//   dKdV by role   64 keys             dK, dV       4      dims above 128
//   dQ from dS     nothing             dQ           1      after the kernel by role has stored dS
//   fused          128 keys            dQ, dK, dV   5      long rows at dims 64 and 128
//
// dKdV and dQ together take seven GEMMs where the fused kernel takes five. But each of their sums
// belongs to one CTA, so they are deterministic without locks, and have no float32 dQ to clear, add
// to and round. That makes them faster for short rows.
//
// The bottleneck is the bandwidth of shared memory, so resident rows are held in registers where
// they fit. While MMAs saturate it, a load takes some 500 cycles. So where they can, the tensor
// cores add the statistics of each query. Else those are read long before their use, and the
// accumulator of dP starts from its shift.
//
// Roles
// - The producer is one thread. It fetches work tiles and loads by TMA. In a cluster of two it
//   loads half of each streamed block for both CTAs.
// - Two warps copy the statistics of streamed queries, which TMA cannot address. In a dQ kernel
//   that makes the statistics, they prefetch its sources.
// - Under a mask, the producer walks its runs and tells the others each block, one block ahead. All
//   heads of a tile must have the same mask. A bias travels with Q or K. A scout finds the next
//   tile's runs, except in the fused kernel.
// - The consumers are two warpgroups with 240 registers a thread, or three with 160.
//
// Barriers
// - resident_pipeline[r] has one stage. It carries the resident rows, and announces a work tile.
//   Each consumer has its own, unless they read each other's rows.
// - statistics_pipeline announces a work tile to those two warps.
// - head_pipeline and value_pipeline carry the streamed blocks. Log sums travel with Q, and shifts
//   with dO. Where streams_residents() holds, a tile's first stages carry its resident rows.
// - Two consumers ping-pong, which gains up to 7% on an H100. Three do not: they would lose up to
//   13%.
//
// Only the fused kernel at dim 128 and the kernel by role use clusters, from 6144 queries a key,
// since they ask most of L2. Elsewhere multicast gains about 1% at best, and loses 2 to 5% on
// windows.
#pragma once

#include "attention/dropout.cuh"
#include "attention/epilogue.cuh"
#include "attention/general_mask.cuh"
#include "attention/scores.cuh"
#include "attention/sm90_bias.cuh"
#include "attention/sm90_column_terms.cuh"
#include "attention/sm90_dim_parts.cuh"
#include "attention/sm90_params.hpp"
#include "attention/sm90_stored_ds.cuh"
#include "core/sm90_pipeline.cuh"
#include "core/sm90_tile.cuh"
#include "core/tile_scheduler.cuh"

namespace truetile::kernels::sm90 {

struct NoExchange {
  TT_DEVICE void init() {}
};

template <Element kElement, int kGroups, int kHeadDim, int kValueDim>
struct ResidentTiles {
  SmemTile<kElement, kWarpgroupRows, kHeadDim> resident_head[kGroups];
  SmemTile<kElement, kWarpgroupRows, kValueDim> resident_value[kGroups];
};

template <Element kElement, int kHeadDim, int kValueDim>
struct ResidentTiles<kElement, 0, kHeadDim, kValueDim> {};

// `Exchange` is the kernel's own shared memory, and `Signals` its own barriers.
template <BackwardConfig kConfig, class Exchange = NoExchange, class Signals = NoExchange>
struct BackwardMainloop {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kClusterSize = kConfig.cluster_size;
  static constexpr int kColumns = kConfig.block_columns;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr int kValueDim = kConfig.value_dim;
  static constexpr bool kRowsAreKeys = kConfig.rows_are_keys();
  static constexpr bool kReadsDs = kConfig.pass == Pass::dq_from_ds;
  static constexpr bool kAddsStatistics = kConfig.adds_statistics();
  static constexpr bool kStreamsResidents = kConfig.streams_residents();
  static constexpr int kResidentPipelines = kConfig.exchange_bytes() > 0 ? 1 : kConfig.warpgroups;
  static constexpr int kGroupsPerPipeline = kConfig.row_groups() / kResidentPipelines;
  // Whether the walk also serves other rows, which may see other blocks.
  static constexpr bool kSharesWalk = kClusterSize * kResidentPipelines > 1;
  static constexpr bool kMasked = kConfig.masked;
  static constexpr bool kBiased = kConfig.bias != BiasForm::none;
  // In the fused kernel the spare thread is the adder.
  static constexpr bool kHasScout = kMasked && kConfig.pass != Pass::fused;
  static_assert(!kMasked || (kConfig.cluster_rows() == kMaskSide && kConfig.row_groups() == 2));

  using Staging = WarpStaging<kElement, kConfig.staging_columns>;
  using Statistics = conditional_t<kAddsStatistics, ColumnTerms<kColumns>, ColumnValues<kColumns>>;
  using HeadState = PipelineState<kConfig.head_stages, kClusterSize>;
  using ValueState = PipelineState<kConfig.value_stages, kClusterSize>;
  using ResidentHead = Resident<kElement, kHeadDim, kConfig.held_head_dim>;
  using ResidentValue = Resident<kElement, kValueDim, kConfig.held_value_dim>;

  static TT_DEVICE bool makes_statistics(const BackwardParams& params) {
    return kConfig.can_make_statistics() && params.sources.out.data != nullptr;
  }

  // One streamed block. `head` is its head in the streamed tensors.
  struct Step {
    int head;
    int column;
    bool first;
    bool last_head;
    int lowest;  // the first column that the consumer sees
    bool partial;

    // Under a mask, `last_head` is set only for its last block.
    TT_DEVICE bool last() const { return last_head && (kMasked || column <= lowest); }

    // Moves on to the head's next visible block, if it has one.
    TT_DEVICE bool next() {
      if (column <= lowest) return false;
      column -= kColumns;
      first = false;
      return true;
    }
  };

  // The streamed blocks of a tile: for each of its heads, the columns from `top` down to `bottom`.
  struct Walk {
    Range heads;
    int top;
    int bottom;

    static TT_DEVICE Range heads_of(const BackwardParams& params, const WorkTile& work) {
      const int kv_head = work.head / params.heads.group;
      return kRowsAreKeys ? params.heads.query_heads(work.head) : Range{kv_head, kv_head + 1};
    }

    static TT_DEVICE Walk of(const BackwardParams& params, const WorkTile& work) {
      const Range heads = heads_of(params, work);
      return {work.steps > 0 ? heads : Range{}, work.top_column,
              work.top_column - (work.steps - 1) * kColumns};
    }

    TT_DEVICE Walk uniform() const {
      return {{ptx::uniform(heads.begin), ptx::uniform(heads.end)},
              ptx::uniform(top),
              ptx::uniform(bottom)};
    }

    TT_DEVICE void for_each(auto visit) const {
#pragma unroll 1
      for (Step step = {heads.begin, top, true}; step.head < heads.end; step.first = false) {
        visit(step);
        const bool last_of_head = step.column == bottom;
        step.column = last_of_head ? top : step.column - kColumns;
        step.head += last_of_head;
      }
    }
  };

  struct BandTile : WorkTile {
    Walk walk;
    int boost;
  };

  // A step under a mask, as the producer tells the others of it.
  struct alignas(16) ToldStep {
    MaskBlock block;
    int head;
    int left;  // of the tile's steps, after this one

    TT_DEVICE Step step(bool first) const {
      return {.head = head,
              .column = block.column,
              .first = first,
              .last_head = left == 0,
              .partial = block.partial()};
    }
  };

  struct MaskedTile : BandTile {
    MaskBlocks<kMasked ? kColumns : kMaskSide> blocks;
    ToldStep first_step;
  };

  using BackwardWorkTile =
      InOwnColumns<conditional_t<kMasked, MaskedTile, BandTile>, kConfig.dim_parts>;

  // The producer's state, for which it has no registers, and what it has told.
  struct MaskedWalk {
    static constexpr u32 kSlots = 8;  // twice the most stages, since some read a step late

    ToldStep slots[kSlots];
    typename decltype(MaskedTile::blocks)::Cursor cursor;
    int left_of_head;
    u32 told;
    TileScout scout;

    TT_DEVICE ToldStep& operator[](u32 count) { return slots[count % kSlots]; }
  };

  struct Shared
      : ResidentTiles<kElement, kConfig.resident_rows() / kWarpgroupRows, kHeadDim, kValueDim>,
        BiasStages<kConfig.bias, kRowsAreKeys ? kColumns : kMaskSide,
                   kRowsAreKeys ? kMaskSide : kColumns, kConfig.head_stages> {
    SmemTile<kElement, kColumns, kHeadDim> head[kConfig.head_stages];
    SmemTile<kElement, kColumns, kValueDim> value[kConfig.value_stages];
    Exchange exchange;
    Statistics log_sums[kConfig.head_stages];
    Statistics shifts[kConfig.value_stages];
    u32 has_huge_log_sums[kConfig.head_stages];  // where those are added
    Pipeline<1> resident_pipeline[kResidentPipelines];
    Pipeline<1> statistics_pipeline;
    Pipeline<kConfig.head_stages, kClusterSize> head_pipeline;
    Pipeline<kConfig.value_stages, kClusterSize> value_pipeline;
    Signals signals;
    TileScheduler<BackwardWorkTile, kClusterSize, kConfig.cta_rows(), kColumns,
                  kRowsAreKeys ? Anchor::first_row
                  : kMasked    ? Anchor::last_tile
                               : Anchor::last_row,
                  kReadsDs ? kColumns : 1, kConfig.dim_parts>
        scheduler;
    PartialScores<kConfig.score_parts(), kColumns> partial_scores;
    conditional_t<kMasked, MaskedWalk, u8> masked;
  };
  static_assert(sizeof(Shared) + 4 * kConfig.warpgroups * Staging::kBytes <=
                kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);
  static_assert(kConfig.held_head_dim != kColumns && kConfig.held_value_dim != kColumns,
                "ptxas 13.0 would give P or dS the registers of the held rows");

  class Producer {
   public:
    TT_DEVICE Producer(const BackwardParams& params, Shared& shared)
        : params_(params),
          shared_(shared),
          heads_(shared.head_pipeline),
          values_(shared.value_pipeline) {}

    // Loads are issued in the order in which their buffers come free. Fetching the next tile last
    // keeps the CTAs level, and the stages in flight hide the round trip.
    TT_DEVICE void run() {
#pragma unroll 1
      for (;; ++tile_) {
        if constexpr (kHasScout) {
          shared_.masked.scout.wait_for(tile_);
          shared_.masked.scout.ask_if(work().steps == 0);
        } else {
          describe();
        }
        if (kRowsAreKeys || makes_statistics(params_)) {
          shared_.statistics_pipeline.empty[0].wait(~tile_ & 1);
          shared_.statistics_pipeline.full[0].arrive();
        }
        if constexpr (kMasked) {
          work().steps > 0 ? load_masked_tile() : publish_tile();
          if (work().steps < 0) return;
          continue;
        }
        if (work().steps > 0) {
          if constexpr (kStreamsResidents) stream_residents();
          load_block({work().walk.heads.begin, work().walk.top});
        }
        publish_tile();
        if (work().steps < 0) return;
        work().walk.for_each([&](Step step) {
          if (!step.first) load_block(step);
        });
      }
    }

    // In a thread of its own.
    TT_DEVICE void scout() {
      const auto describe_tile = [&](u32 tile) -> const WorkTile& {
        tile_ = tile;
        describe();
        return work();
      };
      shared_.masked.scout.run(describe_tile, [&](const WorkTile& tile) {
        for (int group = 0; group < kConfig.row_groups(); ++group) {
          const ptx::BoxCorner corner = resident_corner(tile.row + group * kWarpgroupRows);
          SmemTile<kElement, kWarpgroupRows, kHeadDim>::prefetch(params_.resident_head, corner);
          SmemTile<kElement, kWarpgroupRows, kValueDim>::prefetch(params_.resident_value, corner);
        }
      });
    }

   private:
    TT_DEVICE BackwardWorkTile& work() const { return shared_.scheduler[tile_]; }

    TT_DEVICE void describe() {
      shared_.scheduler.describe(params_.schedule, tile_,
                                 tile_ > 0 ? shared_.scheduler.fetch(params_.schedule) : 0);
      if constexpr (kMasked) {
        describe_masked_tile();
      } else {
        work().walk = Walk::of(params_, work());
      }
      u32 part_steps = params_.schedule.part_steps;
      if constexpr (kMasked) ptx::pin(part_steps);  // or what follows from it is kept, and spilled
      work().boost = boost_of<kElement>(work().sequence.band, kRowsAreKeys, part_steps);
    }

    TT_DEVICE void describe_masked_tile() {
      BackwardWorkTile& tile = work();
      if (tile.steps < 0) return;
      if (kConfig.bias == BiasForm::dense)
        put_sharers_together(tile, params_.schedule, params_.bias.sharers);
      const Range heads = tile.walk.heads = Walk::heads_of(params_, tile);
      tile.first_step.head = heads.begin;
      tile.first_step.left = heads.size();
      find_blocks(tile, params_.masking.index(kRowsAreKeys),
                  kRowsAreKeys ? heads.begin : tile.head);
      tile.first_step.block = tile.blocks.top.block;
      tile.first_step.left = tile.first_step.left * tile.steps - 1;
    }

    TT_DEVICE void load_masked_tile() {
      const BackwardWorkTile& tile = work();
      MaskedWalk& walk = shared_.masked;
      walk.cursor = tile.blocks.top;
      walk.left_of_head = tile.steps;
      ToldStep told = tile.first_step;
#pragma unroll 1
      for (bool first = true; told.left >= 0; first = false) {
        const Step step = told.step(first);
        if (--walk.left_of_head > 0) {
          tile.blocks.advance(walk.cursor);
        } else {
          walk.cursor = tile.blocks.top;
          walk.left_of_head = tile.steps;
          ++told.head;
        }
        heads_.wait_until_empty();
        walk[walk.told++] = {walk.cursor.block, told.head, told.left - 1};
        if constexpr (kBiased) {
          shared_.load_bias(
              heads_.stage(), params_,
              kRowsAreKeys ? ptx::BoxCorner{tile.row, step.column, step.head, tile.sequence.index}
                           : ptx::BoxCorner{step.column, tile.row, tile.head, tile.sequence.index},
              heads_.full());
        }
        load_block(step);
        if constexpr (kHasScout) walk.scout.ask_if(first ? told.left <= 1 : told.left == 1);
        if (first) publish_tile();
        told = walk[walk.told - 1];
      }
    }

    TT_DEVICE void load_block(Step step) {
      const ptx::BoxCorner corner = work().column_corner(step.column, step.head);
      load_next(shared_.head, heads_, params_.streamed_head, corner);
      if constexpr (kReadsDs) {
        load_ds(step.column);
      } else {
        load_next(shared_.value, values_, params_.streamed_value, corner);
      }
    }

    // Each consumer's square, if it is visible.
    TT_DEVICE void load_ds(int key) {
      const StoredDs& stored = params_.stored_ds;
      const int strip = stored.strip(work().sequence.index, work().head, key);
      const Range seen = work().sequence.band.transposed().keys_seen_by_any({key, key + kColumns});
      const int row = work().row;
      const int begin = max(row, seen.begin & -StoredDs::kSide);
      const int end = min(row + kConfig.cta_rows(), round_up<u32>(seen.end, StoredDs::kSide));
      const u32 bytes = Range{begin, end}.size() * StoredDs::kQueryBytes;
      values_.wait_until_empty();
      values_.full().arrive_expecting(bytes);
      if (bytes > 0) {
        ptx::bulk_load(
            shared_.value[values_.stage()].address() + (begin - row) * StoredDs::kQueryBytes,
            stored.data + i64{strip * StoredDs::kSide + begin} * StoredDs::kQueryBytes, bytes,
            values_.full(), ptx::EvictionPolicy(true));
      }
      values_.advance();
    }

    TT_DEVICE ptx::BoxCorner resident_corner(int row) const {
      return work().row_corner(row,
                               kRowsAreKeys ? params_.heads.kv_head(work().head) : work().head);
    }

    TT_DEVICE void stream_residents() {
      const ptx::BoxCorner corner = resident_corner(work().row);
      load_next<false>(shared_.head, heads_, params_.resident_head, corner);
      load_next<false>(shared_.value, values_, params_.resident_value, corner);
    }

    TT_DEVICE void publish_tile() {
      constexpr u32 kBytes =
          bytes_of(kElement, kGroupsPerPipeline * kWarpgroupRows * (kHeadDim + kValueDim));
#pragma unroll
      for (int index = 0; index < kResidentPipelines; ++index) {
        Pipeline<1>& pipeline = shared_.resident_pipeline[index];
        const int row = work().row + index * kWarpgroupRows;
        const bool needed = kConfig.resident_rows() > 0 && work().steps > 0 && row >= 0;
        ptx::BoxCorner corner = resident_corner(row);
        pipeline.empty[0].wait(~tile_ & 1);
        pipeline.full[0].arrive_expecting(needed ? kBytes : 0);
        if (!needed) continue;
        if constexpr (kConfig.resident_rows() > 0) {
#pragma unroll
          for (int group = index; group < index + kGroupsPerPipeline; ++group) {
            shared_.resident_head[group].copy(params_.resident_head, corner, pipeline.full[0]);
            shared_.resident_value[group].copy(params_.resident_value, corner, pipeline.full[0]);
            corner.row += kWarpgroupRows;
          }
        }
      }
    }

    const BackwardParams& params_;
    Shared& shared_;
    HeadState heads_;
    ValueState values_;
    u32 tile_ = 0;
  };

  template <int kStages>
  static TT_DEVICE void load_statistics(float Statistic::* member, Statistics (&stages)[kStages],
                                        Pipeline<kStages, kClusterSize>& pipeline,
                                        const BackwardParams& params, Shared& shared) {
    PipelineState<kStages, kClusterSize> state(pipeline);
    u32 told = 0;
    for (PipelineState<1> tiles(shared.statistics_pipeline);; tiles.advance()) {
      tiles.wait_until_full();
      const BackwardWorkTile& work = shared.scheduler[tiles.count()];
      if (!work.exists()) return;
      shared.statistics_pipeline.empty[0].arrive(ptx::elect_one());
      if (kStreamsResidents && work.steps > 0) {
        state.wait_until_empty();
        state.full().arrive();
        state.advance();
      }
      const auto load = [&](Step step) {
        const auto source = [&] {
          return params.statistics.of(work.sequence.columns, step.head) + step.column;
        };
        if constexpr (kAddsStatistics) {
          const bool are_log_sums = member == &Statistic::log_sum;
          LaneStatistics<kColumns> own(source(), member, work.sequence.band.keys - step.column);
          const bool huge = are_log_sums && own.to_score_offsets(params.scores.to_log2);
          state.wait_until_empty();
          if (are_log_sums) shared.has_huge_log_sums[state.stage()] = huge;
          stages[state.stage()].write(own);
          state.full().arrive();
        } else {
          state.wait_until_empty();
          stages[state.stage()].start_copy(source(), member, work.sequence.band.keys - step.column);
          state.full().arrive_after_copies();
        }
        if constexpr (kMasked) state.wait_until_full();
        state.advance();
      };
      if constexpr (kMasked) {
#pragma unroll 1
        for (ToldStep next = work.first_step; next.left >= 0; next = shared.masked[told++])
          load(next.step(false));
      } else {
        work.walk.for_each(load);
      }
    }
  }

  // Brings a tile's rows of `tensor` to L2, from which the dQ kernel makes its statistics.
  template <class T>
  static TT_DEVICE void prefetch_rows(const Strided<T>& tensor, Shared& shared) {
    for (PipelineState<1> tiles(shared.statistics_pipeline);; tiles.advance()) {
      tiles.wait_until_full();
      const BackwardWorkTile& work = shared.scheduler[tiles.count()];
      if (!work.exists()) return;
      const Range rows = work.sequence.band.existing({work.row, work.row + kConfig.cta_rows()});
#pragma unroll 1
      for (int row = rows.begin + ptx::lane(); row < rows.end; row += kWarpThreads)
        ptx::prefetch_to_l2(tensor.of(work.sequence.rows, row, work.head),
                            tensor.columns * sizeof(T));
      __syncwarp();
      shared.statistics_pipeline.empty[0].arrive(ptx::elect_one());
    }
  }

  // What a kernel builds on. It must release each streamed block, and once a tile its resident
  // rows.
  struct Consumer {
    const BackwardParams& params;
    Shared& shared;
    int warp;  // counted from the first consumer
    PingPongBarrier<kConfig.warpgroups, kConfig.warpgroups == 2 && !kReadsDs> ping_pong;
    PipelineState<1> residents;
    HeadState heads;
    ValueState values;
    const BackwardWorkTile* work = nullptr;
    Range rows;  // the warpgroup's
    Parts<kColumns / kMmaDepth> parts;
    bool boosted;
    u32 swaps = 0;
    u32 told = 0;
    ToldStep heard;  // of the next step. It is read long before its use
    Step next;
    int mask_batch;
    int mask_head;
    Visible<kColumns> visible;  // of a partial block

    TT_DEVICE Consumer(const BackwardParams& params, Shared& shared, int warp)
        : params(params),
          shared(shared),
          warp(warp),
          ping_pong(warp / 4),
          residents(shared.resident_pipeline[kResidentPipelines == 1 ? 0 : warp / 4]),
          heads(shared.head_pipeline),
          values(shared.value_pipeline) {}

    TT_DEVICE int warpgroup() const { return warp / 4; }
    TT_DEVICE int row_group() const { return kConfig.row_groups() == 1 ? 0 : warpgroup(); }
    TT_DEVICE int first_row_of_warp() const { return warp % 4 * kWarpRows; }
    TT_DEVICE int warp_row() const { return rows.begin + first_row_of_warp(); }
    TT_DEVICE const Band& band() const { return work->sequence.band; }
    TT_DEVICE int boost() const { return boosted ? max(work->boost, 1) : 0; }
    TT_DEVICE Staging staging() const { return {shared, warp}; }

    TT_DEVICE ResidentHead resident_head() const {
      if constexpr (kStreamsResidents) {
        return {streamed_head(), first_row_of_warp()};
      } else {
        return {shared.resident_head[row_group()], first_row_of_warp()};
      }
    }
    TT_DEVICE ResidentValue resident_value() const {
      if constexpr (kStreamsResidents) {
        return {streamed_value(), first_row_of_warp()};
      } else {
        return {shared.resident_value[row_group()], first_row_of_warp()};
      }
    }
    TT_DEVICE const auto& streamed_head() const { return shared.head[heads.stage()]; }
    TT_DEVICE const auto& streamed_value() const { return shared.value[values.stage()]; }
    TT_DEVICE const auto& log_sums() const { return shared.log_sums[heads.stage()]; }
    TT_DEVICE const auto& shifts() const { return shared.shifts[values.stage()]; }

    TT_DEVICE DsWriter<kConfig.can_store_ds()> ds_writer() const {
      return {params.stored_ds, *work, work->walk.uniform().heads,
              first_own_column<kConfig.dim_parts>() == 0 ? rows : Range{}};
    }

    TT_DEVICE bool residents_are_in_stages() const {
      return kStreamsResidents && ptx::uniform(work->steps) > 0;
    }

    // Waits for the next tile. False if there is none.
    TT_DEVICE bool receive() {
      residents.wait_until_full();
      work = &shared.scheduler[residents.count()];
      const int first = ptx::uniform(work->row) + row_group() * kWarpgroupRows;
      rows = {first, first + kWarpgroupRows};
      parts = {};
      boosted = kElement == Element::float16 && ptx::any_lane(work->boost != 0);
      if (residents_are_in_stages()) {
        heads.wait_until_full();
        values.wait_until_full();
      }
      return work->exists();
    }

    // Calls `visit` for each block that `watching` can see, and lets the others go by. `visit` may
    // take more blocks through Step::next().
    TT_DEVICE void walk(Range watching, auto visit) {
      if constexpr (kMasked) return walk_masked(visit);
      if (residents_are_in_stages()) {
        ptx::fence_async_proxy();
        skip_block();
      }
      const Walk walk = work->walk.uniform();
      Range seen = {walk.bottom, walk.heads.empty() ? 0 : 1};
      if constexpr (kSharesWalk) {
        seen = band().keys_seen_by_any(watching);
        seen = {ptx::uniform(seen.begin), ptx::uniform(seen.empty() ? 0 : seen.end)};
      }
      if (seen.end == 0) {
        sync_warpgroup(warpgroup());
        residents.release_and_advance();
      }
      bool first = true;
      walk.for_each([&](Step& step) {
        // The vote shows ptxas that the branch is uniform.
        if (!kSharesWalk ||
            ptx::any_lane(step.column < seen.end && step.column + kColumns > seen.begin)) {
          step.first = first;
          step.last_head = step.head == walk.heads.end - 1;
          step.lowest = seen.begin;
          first = false;
          visit(step);
        } else {
          skip_block();
        }
      });
    }

    TT_DEVICE void walk_masked(auto visit) {
      if (ptx::uniform(work->steps) == 0) {
        sync_warpgroup(warpgroup());
        return residents.release_and_advance();
      }
      mask_batch = ptx::uniform(work->sequence.index);
      mask_head = ptx::uniform(kRowsAreKeys ? work->walk.heads.begin : work->head);
      turn_to(work->first_step, true);
#pragma unroll 1
      for (bool last = false; !last;) {
        const Step step = next;
        visit(step);
        last = step.last();
      }
    }

    // Once a block, under its last MMA.
    TT_DEVICE void look_ahead() {
      if constexpr (kMasked) turn_to(heard, false);
    }

    TT_DEVICE void turn_to(ToldStep step, bool first) {
      step = {step.block.uniform(), ptx::uniform(step.head), ptx::uniform(step.left)};
      next = step.step(first);
      visible = {};
      if (step.block.partial()) {
        visible =
            MaskedScores<kRowsAreKeys>(params.masking, band(), mask_batch, mask_head, warp_row())
                .template visible_in<kColumns>(step.block);
      }
    }

    // PingPongBarrier are passed before waiting, since the producer may be waiting for a stage that
    // the other consumer frees in its turn. Consumers that keep the same rows skip together, and
    // need none.
    TT_DEVICE void skip_block() {
      for (int turn = 0; turn < (kConfig.row_groups() == 1 ? 0 : 2); ++turn) {
        ping_pong.wait();
        ping_pong.signal();
      }
      heads.wait_until_full();
      values.wait_until_full();
      sync_warpgroup(warpgroup());
      heads.release_and_advance();
      values.release_and_advance();
    }

    // Once a block, while no MMA is running. `take(first)` moves the gradients to their carries.
    TT_DEVICE void count_block(auto take) {
      if (parts.next(params.schedule.part_steps)) [[unlikely]]
        take(parts.first(params.schedule.part_steps));
    }

    TT_DEVICE ScoreModifier modifier(Step step) const {
      ScoreModifier modifier(params.scores, band().position(warp_row()));
      if constexpr (kConfig.modifies_scores)
        modifier.read_slope(work->sequence.index, kRowsAreKeys ? step.head : work->head);
      return modifier;
    }

    // Best called before the block's MMAs start, while their registers are free.
    TT_DEVICE auto draw(Step step) const {
      return DropoutIf<kConfig.dropout, kRowsAreKeys>(params.dropout, work->sequence.index,
                                                      kRowsAreKeys ? step.head : work->head,
                                                      warp_row())
          .template draw<kColumns>(step.column);
    }

    // Once the block has arrived, and before the MMA of S.
    TT_DEVICE void start_from_bias(Accumulator<kColumns>& scores) const {
      if constexpr (kBiased) {
        shared.template start_from_bias<kRowsAreKeys>(scores, heads.stage(), warp * kWarpRows,
                                                      params);
        ptx::pin(scores.values);
      }
    }

    // Of S or dP, once its MMA has finished.
    TT_DEVICE void complete(Accumulator<kColumns>& sums) {
      shared.partial_scores.complete(sums, warp, swaps);
    }

    TT_DEVICE float gain() const { return kConfig.dropout ? params.dropout.gain : 1; }

    // These two leave dP + shift where the columns are queries. Unless dropout comes between them,
    // the MMA starts from the shifts, which saves adding them.
    TT_DEVICE void before_dp(Accumulator<kColumns>& dp) const {
      if constexpr (!kConfig.dropout) shifts().fill(dp);
      if constexpr (kConfig.dim_parts > 1) dp.scale_rows({0.5F, 0.5F});  // both CTAs add them
    }

    TT_DEVICE void after_dp(Accumulator<kColumns>& dp, const auto& kept) const {
      if constexpr (kConfig.dropout)
        kept.pass_back(dp, gain(), [&](int, int index) { return shifts().at(index); });
    }

    // Resident rows are free after the tile's last block, or its first if they are in registers.
    TT_DEVICE void release_residents_after(Step step, bool all_held = false) {
      if (all_held ? step.first : step.last()) residents.release_and_advance();
    }

    // Turns S into P, and dP into dS without the scale. Both MMAs have been started, and
    // `finish_gradients` waits for the second and leaves dP + shift.
    TT_DEVICE void differentiate(Step step, Accumulator<kColumns>& probs,
                                 Accumulator<kColumns>& gradients, const auto& log_sums,
                                 const auto& mask, auto finish_gradients) {
      const ScoreModifier score_modifier = modifier(step);
      wait_mma<1>(probs);
      complete(probs);
      // Softcap's derivative goes straight into dP, since no registers are left to keep it in.
      if constexpr (kConfig.modifies_scores) {
        finish_gradients();
        modify_scores(probs, gradients, score_modifier, params.scores, step.column);
      }
      recompute_probs(probs, log_sums, params.scores.to_log2, boost());
      if (kMasked && step.partial) visible.keep(probs, 0);
      mask.apply(probs, step.column, 0);
      if constexpr (!kConfig.modifies_scores) finish_gradients();
      gradients.multiply_by(probs);
      if constexpr (kMasked) heard = shared.masked[told++];
    }

    template <int kDim>
    TT_DEVICE void write(Accumulator<kDim>& gradient, const Carry<kDim / 2>& carry, float scale,
                         const Output& output) const {
      const int valid_rows = ptx::uniform(band().queries) - warp_row();
      // The vote leaves a predicate, where the kind would take a register past the carry.
      const float factor = ptx::any_lane(work->sequence.kind == Sequence::Kind::broken)
                               ? ptx::nan()
                               : scale * ptx::power_of_two(-boost());
      if (parts.many(params.schedule.part_steps)) [[unlikely]]
        carry.give_back(gradient.values);
      zero_blind_rows(gradient, band(), warp_row());
      if (warp_row() >= 0 && valid_rows > 0) {
        const int terms = kRowsAreKeys ? params.heads.terms() : 1;
        ptx::BoxCorner corner = work->row_corner(warp_row(), work->head * terms);
        gradient.scale_rows({factor, factor});
        staging().store(gradient, output, corner, valid_rows);
        if (terms > 1) [[unlikely]] {
          gradient.template subtract_rounded<kElement>();
          ++corner.head;
          staging().store(gradient, output, corner, valid_rows);
        }
      }
      __syncwarp();  // ptxas keeps the tile loop in uniform registers only if it ends converged
    }
  };

  // `pass(consumer)` works through the tiles. `assist(shared)` runs in a spare thread.
  static TT_DEVICE void run(const BackwardParams& params, auto pass, auto... assist) {
    // The mask is older than the kernel before. One CTA waits, so that the grids end in order.
    if (kMasked && params.gate.width != nullptr) __threadfence();  // as in run_roles
    if (kMasked && params.gate.closed()) {
      ptx::let_next_grid_launch();
      if (blockIdx.x == 0) ptx::wait_for_previous_grid();
      return;
    }
    Shared& shared = shared_memory<Shared>();
    // The dQ kernel needs nothing from the dKdV kernel before it, and fills the SMs that it leaves.
    run_roles<kConfig, kConfig.pass != Pass::dq>(
        [&] {
          ptx::prefetch_map(params.streamed_head);
          if constexpr (!kReadsDs) {
            ptx::prefetch_map(params.streamed_value);
            ptx::prefetch_map(params.resident_head);
            ptx::prefetch_map(params.resident_value);
          }
          for (auto& pipeline : shared.resident_pipeline)
            pipeline.init(kConfig.warpgroups / kResidentPipelines);
          constexpr int kLoaders = kRowsAreKeys ? 1 + kWarpThreads : 1;
          shared.head_pipeline.init(kConfig.warpgroups, kLoaders + kBiased);
          shared.value_pipeline.init(kConfig.warpgroups, kLoaders);
          shared.statistics_pipeline.init(2);
          shared.signals.init();
          shared.scheduler.init();
          shared.partial_scores.init();
          if constexpr (kMasked) shared.masked.told = 0;
          if constexpr (kHasScout) shared.masked.scout.init();
        },
        [&](int warp) {
          if (warp == 0) {
            ptx::keep_one_lane();
            Producer(params, shared).run();
          } else if ((sizeof...(assist) > 0 || kHasScout) && warp == 3) {
            ptx::keep_one_lane();
            if constexpr (kHasScout) Producer(params, shared).scout();
            (assist(shared), ...);
          } else if constexpr (kRowsAreKeys) {
            if (warp == 1)
              load_statistics(&Statistic::log_sum, shared.log_sums, shared.head_pipeline, params,
                              shared);
            if (warp == 2)
              load_statistics(&Statistic::shift, shared.shifts, shared.value_pipeline, params,
                              shared);
          } else if (makes_statistics(params)) {
            if (warp == 1) prefetch_rows(params.sources.out, shared);
            if (warp == 2) prefetch_rows(params.sources.residual, shared);
          }
        },
        [&](int warp) {
          Consumer consumer(params, shared, warp);
          pass(consumer);
          consumer.staging().drain();
        });
  }
};

}  // namespace truetile::kernels::sm90
