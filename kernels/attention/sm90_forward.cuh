// Attention forward for Hopper, O = softmax(Q K^T) V. The kernel is persistent and
// warp-specialised.
//
// Softmax is the bottleneck at small head dims, and the tensor cores at dim 256. So the consumers
// ping-pong: while one issues S = Q K^T for a block of keys and O += P V for the block before, the
// others run their softmax (sm90_mainloop.cuh). Under load an H100's clock falls to between 1.55
// and 1.8 GHz, so saving power also gains speed.
//
// Roles
// - The producer is one thread of warpgroup 0. It fetches work tiles from the tile scheduler, and
//   loads Q, K and V by TMA. In a cluster of two it loads half of each K and V block for both CTAs.
// - The consumers are two to four warpgroups with 64 queries each. They share K and V but nothing
//   else. Each skips the key blocks that it cannot see, so a causal diagonal costs only what 64-row
//   tiles would.
// - Under a mask, the producer walks its runs and tells the consumers each block, one block ahead.
//   Both consumers then take every block of the tile. A bias travels with K (sm90_bias.cuh). A
//   scout finds the next tile's runs.
//
// Q and K may be e4m3 or int8 (sm90_int8.cuh). V is then still 16-bit: the producer's three
// spare warps widen an e4m3 one into scratch, heads ahead of its use (widen.cuh). With e4m3, two
// consumers leave the tensor cores idle however short their softmax is made, since a running MMA
// slows it. Three with blocks of 64 keys gain 6%, once softmax no longer looks for maxima.
//
// Above dim 256, the CTAs of a cluster share their rows and not their loads (sm90_dim_parts.cuh).
//
// Barriers
// - q_pipeline[w] has one stage. It carries consumer w's Q, and announces a work tile.
// - k_pipeline and v_pipeline are separate, so that K is freed one MMA earlier than V.
// - The ping-pong barriers pass the right to issue MMAs round the consumers.
// - The scheduler has two barriers that carry a tile's index from a cluster's first CTA to its
//   second.
//
// Budgets
// - Shared memory holds Q and the stages of K and V, and stages O in what is left.
// - Registers hold S (keys / 2), P (keys / 4), O (value_dim / 2), and Q (head_dim / 4) where it
//   fits. That is at most 200 of 232 with two consumers, 132 of 160 with three, and 80 of 112
//   with four.
//
// Choices, measured on an H100
// - Multicast serves only long sequences, and never dims up to 96. It gains 1 to 2% on long
//   sequences by saving power; elsewhere, coupling two CTAs loses 3 to 5%.
// - Only the scout prefetches to L2. That gains 1% on short masked tiles, and nothing elsewhere.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/general_mask.cuh"
#include "attention/scores.cuh"
#include "attention/sm90_bias.cuh"
#include "attention/sm90_dim_parts.cuh"
#include "attention/sm90_int8.cuh"
#include "attention/sm90_mainloop.cuh"
#include "attention/widen.cuh"
#include "core/sm90_pipeline.cuh"
#include "core/sm90_tile.cuh"
#include "core/tile_scheduler.cuh"

namespace truetile::kernels::sm90 {

template <ForwardConfig kConfig>
struct AttentionForward {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kWarpgroups = kConfig.warpgroups;
  static constexpr int kKeys = kConfig.block_keys;
  static constexpr int kStages = kConfig.stages;
  static constexpr int kClusterSize = kConfig.cluster_size;
  static constexpr int kParts = kConfig.dim_parts;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr int kValueDim = kConfig.value_dim;

  using Staging = WarpStaging<kElement, kConfig.staging_columns>;
  using KeyValueState = PipelineState<kStages, kClusterSize>;

  static constexpr bool kE4m3 = kConfig.keys == KeyForm::e4m3;
  static constexpr bool kInt8 = kConfig.keys == KeyForm::int8;
  static constexpr bool kMasked = kConfig.masked;
  static constexpr bool kBiased = kConfig.bias != BiasForm::none;
  static_assert(!kMasked || (kClusterSize == 1 && kConfig.cta_queries() == kMaskSide));

  // More than there are stages, since a warp may read one after its warpgroup has freed the stage.
  static constexpr u32 kToldBlocks = 2 * kStages;

  struct MaskedTile : WorkTile {
    MaskBlocks<kMasked ? kKeys : kMaskSide> blocks;
  };
  using Tile = InOwnColumns<conditional_t<kMasked, MaskedTile, WorkTile>, kParts>;

  struct Shared : BiasStages<kConfig.bias, kMaskSide, kKeys, kStages> {
    SmemTile<kConfig.key_element(), kWarpgroupRows, kHeadDim> q[kWarpgroups];
    SmemTile<kConfig.key_element(), kKeys, kHeadDim> k[kStages];
    ValueStage<kConfig> v[kStages];
    Pipeline<1> q_pipeline[kWarpgroups];
    Pipeline<kStages, kClusterSize> k_pipeline;
    Pipeline<kStages, kClusterSize> v_pipeline;
    TileScheduler<Tile, kClusterSize, kConfig.cta_queries(), kKeys,
                  kMasked ? Anchor::last_tile : Anchor::last_row, 1, kParts>
        scheduler;
    PartialScores<kParts, kKeys> partial_scores;
    MaskBlock next_blocks[kToldBlocks];
    TileScout scout;
    conditional_t<kInt8, BiasedSums, u8> biased_sums;
  };
  static_assert(sizeof(Shared) + 4 * kWarpgroups * Staging::kBytes == kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);

  static TT_DEVICE void scout(const ForwardParams& params, Shared& shared) {
    const auto describe = [&](u32 count) -> const Tile& {
      shared.scheduler.describe(params.schedule, count,
                                count > 0 ? shared.scheduler.fetch(params.schedule) : 0);
      Tile& tile = shared.scheduler[count];
      if (kBiased && params.masking.is_needless()) tile.steps = -1;
      if (tile.steps < 0) return tile;
      if (kConfig.bias == BiasForm::dense)
        put_sharers_together(tile, params.schedule, params.bias.sharers);
      find_blocks(tile, params.masking.key_blocks, tile.head);
      return tile;
    };
    shared.scout.run(describe, [&](const WorkTile& tile) {
      for (int group = 0; group < kWarpgroups; ++group) {
        shared.q[group].prefetch(params.q,
                                 tile.row_corner(tile.row + group * kWarpgroupRows, tile.head));
      }
    });
  }

  class Producer {
   public:
    TT_DEVICE Producer(const ForwardParams& params, Shared& shared)
        : params_(params), shared_(shared), keys_(shared.k_pipeline), values_(shared.v_pipeline) {}

    TT_DEVICE void run() {
#pragma unroll 1
      for (;; ++tile_) {
        if constexpr (kMasked) {
          shared_.scout.wait_for(tile_);
        } else {
          shared_.scheduler.describe(params_.schedule, tile_, fetched_);
        }
        if (work().steps < 0) break;
        if constexpr (kMasked) {
          load_masked_tile();
        } else {
          load_tile();
        }
      }
      publish_tile();
    }

   private:
    // Fetching late keeps the CTAs level; this is just early enough to hide the round trip.
    static constexpr int kFetchAt = 2;

    TT_DEVICE Tile& work() const { return shared_.scheduler[tile_]; }

    // Loads are issued in the order in which their buffers come free.
    TT_DEVICE void load_tile() {
      const int steps = work().steps;
      if (steps <= kFetchAt) fetched_ = shared_.scheduler.fetch(params_.schedule);
      if (steps == 0) return publish_tile();
      ptx::BoxCorner corner =
          work().column_corner(work().top_column, work().head / params_.heads_per_kv_head);
      load_next(shared_.k, keys_, params_.k, corner);
      publish_tile();
      if constexpr (kE4m3) wait_until_widened(params_.widening, corner.batch, corner.head);
#pragma unroll 1
      for (int left = steps; left > 0; --left) {
        const ptx::BoxCorner previous = corner;
        corner.row -= kKeys;
        if (left == kFetchAt && left < steps) fetched_ = shared_.scheduler.fetch(params_.schedule);
        if (left > 1) load_next(shared_.k, keys_, params_.k, corner);
        load_next(shared_.v, values_, params_.v, previous);
      }
    }

    TT_DEVICE void load_masked_tile() {
      constexpr int kAskAt = kFetchAt + 1;
      const Tile& tile = work();
      const int steps = tile.steps;
      shared_.scout.ask_if(steps <= kAskAt);
      if (steps == 0) return publish_tile();
      const int kv_head = tile.head / params_.heads_per_kv_head;
      auto next = tile.blocks.top;
      const auto load_keys = [&](bool last) {
        const int key = next.block.column;
        last ? void(next.block.slot = kFullBlock) : tile.blocks.advance(next);
        keys_.wait_until_empty();
        shared_.next_blocks[told_++ % kToldBlocks] = next.block;
        if constexpr (kBiased) {
          shared_.load_bias(keys_.stage(), params_, {key, tile.row, tile.head, tile.sequence.index},
                            keys_.full());
        }
        load_next(shared_.k, keys_, params_.k, tile.column_corner(key, kv_head));
        return key;
      };
      int key = load_keys(steps == 1);
      publish_tile();
#pragma unroll 1
      for (int left = steps; left > 0; --left) {
        const int previous = key;
        shared_.scout.ask_if(left == kAskAt && left < steps);
        if (left > 1) key = load_keys(left == 2);
        load_next(shared_.v, values_, params_.v, tile.column_corner(previous, kv_head));
      }
    }

    TT_DEVICE void publish_tile() {
#pragma unroll
      for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
        Pipeline<1>& pipeline = shared_.q_pipeline[warpgroup];
        const int row = work().row + warpgroup * kWarpgroupRows;
        const ptx::BoxCorner corner = work().row_corner(row, work().head);
        const bool needed = work().steps > 0 && row >= 0;
        pipeline.empty[0].wait(~tile_ & 1);
        if (needed) {
          shared_.q[warpgroup].load(params_.q, corner, pipeline.full[0]);
        } else {
          pipeline.full[0].arrive();
        }
      }
    }

    const ForwardParams& params_;
    Shared& shared_;
    KeyValueState keys_;
    KeyValueState values_;
    u32 tile_ = 0;
    u32 fetched_ = 0;
    u32 told_ = 0;
  };

  class Consumer {
   public:
    TT_DEVICE Consumer(const ForwardParams& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          warp_(warp),
          mainloop_(shared, warp, params.schedule.part_steps),
          queries_(shared.q_pipeline[warp / 4]) {}

    TT_DEVICE void run() {
      for (;;) {
        queries_.wait_until_full();
        const Tile& work = shared_.scheduler[queries_.count()];
        if (!work.exists()) break;
        const Range own = kMasked ? Range{0, ptx::uniform(work.steps)}
                                  : work.template steps_seen_by<kKeys>(rows_of(work));
        const float key_scale = scale_of(params_.scales.q, work) * scale_of(params_.scales.k, work);
        Softmax softmax(params_.scores.to_log2 * (kConfig.softcap ? 1 : key_scale));
        Output output = {};
        mainloop_.skip(own.begin);
        if (own.empty()) {
          mainloop_.pass_turn();
          sync_warpgroup(warpgroup());
          queries_.release_and_advance();
        } else if constexpr (kMasked) {
          attend_masked(work, own.end, softmax, output);
        } else {
          attend(work, own, key_scale, softmax, output);
        }
        auto&& values = output.template first_columns<kValueDim>();
        write(work, softmax.finish(output), values);
        mainloop_.skip(ptx::uniform(work.steps) - own.end);
      }
      Staging(shared_, warp_).drain();
    }

   private:
    using Mainloop = ForwardMainloop<kConfig, Shared, true>;
    using Softmax = typename Mainloop::Softmax;
    using Output = typename Mainloop::Output;

    TT_DEVICE int warpgroup() const { return warp_ / 4; }
    TT_DEVICE int first_row_of_warp() const { return warp_ % 4 * kWarpRows; }

    TT_DEVICE Range rows_of(const WorkTile& work) const {
      const int first = ptx::uniform(work.row) + warpgroup() * kWarpgroupRows;
      return {first, first + kWarpgroupRows};
    }

    TT_DEVICE int kv_head_of(const WorkTile& work) const {
      return work.head / params_.heads_per_kv_head;
    }

    TT_DEVICE float scale_of(const HeadScale& scale, const WorkTile& work) const {
      if (!kE4m3) return 1;
      if (scale.table.data == nullptr || work.sequence.kind != Sequence::Kind::real)
        return scale.constant;
      return value_of(scale, work.sequence.index, kv_head_of(work));
    }

    TT_DEVICE auto source_of(const WorkTile& work, int warp_row) const {
      if constexpr (kInt8) {
        return Int8Factors(params_.int8, work.sequence, work.head, kv_head_of(work), warp_row,
                           work.steps);
      } else {
        return DropoutIf<kConfig.dropout>(params_.dropout, work.sequence.index, work.head,
                                          warp_row);
      }
    }

    TT_DEVICE void attend(const WorkTile& work, Range blocks, float key_scale, Softmax& softmax,
                          Output& output) {
      const Band& band = work.sequence.band;
      const Range rows = rows_of(work);
      const int warp_row = rows.begin + first_row_of_warp();
      const BandMask mask(band, rows, warp_row);
      ScoreModifier modifier(params_.scores, band.position(warp_row));
      if constexpr (kConfig.alibi) modifier.read_slope(work.sequence.index, work.head);
      const auto modify = [&](Accumulator<kKeys>& scores, int key) {
        shared_.partial_scores.complete(scores, warp_, swaps_);
        if constexpr (kConfig.softcap) modifier.cap(scores, key_scale);
        if constexpr (kConfig.alibi) modifier.bias(scores, key);
        mask.apply(scores, key, -ptx::infinity());
      };
      const auto source = source_of(work, warp_row);
      mainloop_.attend(
          shared_.q[warpgroup()], ptx::uniform(work.top_column) - blocks.begin * kKeys,
          blocks.end - blocks.begin, softmax, output, modify, source,
          [&] { queries_.release_and_advance(); }, [] {});
    }

    // The mainloop's key only counts the steps here. It draws while S is being computed, which is
    // when the next block's mask is read too.
    struct MaskedStep {
      struct Block : MaskBlock {
        Visible<kKeys> visible;
      };

      Consumer& consumer;
      const MaskedScores<false>& scores;
      DropoutIf<kConfig.dropout> dropout;
      mutable Block block;
      mutable Block next;

      TT_DEVICE void look_at(MaskBlock told) const {
        next = {told.uniform()};
        if (next.partial()) next.visible = scores.template visible_in<kKeys>(next);
      }

      template <int>
      TT_DEVICE auto draw(int /*step*/) const {
        block = next;
        // Under a bias alone, a short Q K^T would not hide the read.
        if (kBiased && consumer.params_.masking.key_blocks.data == nullptr) {
          next.column -= kKeys;
        } else {
          look_at(consumer.shared_.next_blocks[consumer.told_++ % kToldBlocks]);
        }
        return dropout.template draw<kKeys>(block.column);
      }
    };

    TT_DEVICE void attend_masked(const Tile& work, int steps, Softmax& softmax, Output& output) {
      const Sequence& sequence = work.sequence;
      const Range rows = rows_of(work);
      const int warp_row = rows.begin + first_row_of_warp();
      const int batch = ptx::uniform(sequence.index);
      const int head = ptx::uniform(work.head);
      const BandMask mask(sequence.band, rows, warp_row);
      const MaskedScores<false> masked(params_.masking, sequence.band, batch, head, warp_row);
      const MaskedStep step = {*this, masked, {params_.dropout, batch, head, warp_row}};
      step.look_at(work.blocks.top.block);
      ScoreModifier modifier(params_.scores, sequence.band.position(warp_row));
      if constexpr (kConfig.alibi) modifier.read_slope(batch, head);
      const auto modify = [&](Accumulator<kKeys>& scores, int /*step*/) {
        const int key = step.block.column;
        if constexpr (kConfig.alibi) {
          if (params_.scores.softcap) modifier.cap(scores);
          modifier.bias(scores, key);
        }
        if (step.block.partial()) step.block.visible.keep(scores, -ptx::infinity());
        mask.apply(scores, key, -ptx::infinity());
      };
      const auto attend = [&](auto... fill) {
        mainloop_.attend(
            shared_.q[warpgroup()], 0, steps, softmax, output, modify, step,
            [&] { queries_.release_and_advance(); }, [] {}, fill...);
      };
      if constexpr (kBiased) {
        attend([&](Accumulator<kKeys>& scores, int stage) {
          shared_.template start_from_bias<false>(scores, stage, warp_ * kWarpRows, params_);
        });
      } else {
        attend();
      }
    }

    // A normalizer may be as large as P is small, and would overflow with a huge scale.
    static TT_DEVICE void apply_value_scale(float scale, RowTotals& totals,
                                            Accumulator<kValueDim>& output) {
      if (scale < ptx::power_of_two(126 + bounds_of(kConfig).floor)) [[likely]]
        return totals.amplify(scale);
      output.scale_rows(totals.normalizer);
      for (float& factor : totals.normalizer) factor = scale;
    }

    TT_DEVICE void write(const Tile& work, RowTotals totals, Accumulator<kValueDim>& output) {
      const Sequence& sequence = work.sequence;
      const int row = rows_of(work).begin + first_row_of_warp();
      const int valid_rows = ptx::uniform(sequence.band.queries) - row;
      if (row < 0 || valid_rows <= 0) return;

      if (kBiased && (params_.lse.data != nullptr || params_.sinks.data != nullptr))
        restore_levels(totals, params_.masking, sequence.index, work.head, row);
      if (kInt8 && (params_.lse.data != nullptr || params_.sinks.data != nullptr))
        restore_key_mean(totals, params_.int8, sequence, work.head, row,
                         params_.scores.before_bias);
      finish_sequence_rows(totals, sequence, work.head, row, params_.sinks, params_.lse);
      if constexpr (kConfig.dropout) totals.amplify(params_.dropout.gain);
      if constexpr (kE4m3) apply_value_scale(scale_of(params_.scales.v, work), totals, output);
      output.scale_rows(totals.normalizer);
      if (store_unrounded<kElement>(output, params_.unrounded, sequence, work.head, row,
                                    first_own_column<kParts>()))
        return;
      Staging(shared_, warp_)
          .store(output, params_.out, work.row_corner(row, work.head), valid_rows);
    }

    const ForwardParams& params_;
    Shared& shared_;
    int warp_;  // counted from the first consumer
    Mainloop mainloop_;
    PipelineState<1> queries_;
    u32 swaps_ = 0;
    u32 told_ = 0;
  };

  static TT_DEVICE void run(const ForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    write_ones<kConfig>(shared.v);
    if constexpr (kInt8) shared.biased_sums.init();
    run_roles<kConfig>(
        [&] {
          ptx::prefetch_map(params.q);
          ptx::prefetch_map(params.k);
          ptx::prefetch_map(params.v);
          for (auto& pipeline : shared.q_pipeline) pipeline.init(1);
          shared.k_pipeline.init(kWarpgroups, 1 + kBiased);
          shared.v_pipeline.init(kWarpgroups);
          shared.scheduler.init();
          shared.partial_scores.init();
          if constexpr (kMasked) shared.scout.init();
        },
        [&](int warp) {
          if constexpr (kE4m3) {
            if (warp > 0) widen_late_heads<kElement, kWarpgroups == 2 ? 6 : 3>(params.widening);
          }
          if (warp > (kMasked ? 1 : 0)) return;
          ptx::keep_one_lane();
          if constexpr (kMasked) {
            if (warp == 1) return scout(params, shared);
          }
          Producer(params, shared).run();
        },
        [&](int warp) { Consumer(params, shared, warp).run(); });
  }
};

}  // namespace truetile::kernels::sm90
