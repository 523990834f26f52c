// All three gradients in one kernel. It is the dKdV kernel, which for each block of queries also
// computes
//   dQ += dS K
// over the CTA's 128 keys, and adds that to float32 sums in global memory in no fixed order. Above
// dim 128 a tile could hold fewer than 100 keys, and those additions would grow in proportion, so
// such dims have no fused kernel.
//
// It serves dims 64 and 128 from 768 and 1536 keys a query, or 384 with dropout, unless the call is
// deterministic, or has softcap, ALiBi or a scale under 2^-60. Under a mask, a MaskGate holds it to
// the same lengths.
//
// Each consumer leaves its dS^T in shared memory, and computes one half of dQ a block
// later, so that it never waits for the other's dS. It leaves that half in shared memory too. A
// spare thread, the adder, starts the TMA additions, which would cost a consumer 9% of its time on
// an H100.
//
// What does not pay on an H100
// - Starting the next block's S and dP behind this block's dK, in one turn, is up to 17% slower.
// - A cluster of two that shares Q and dO is 1% slower at dim 64.
// - Half as many additions gain 3%. That is the most that a pair could gain by summing its dQ,
//   before it pays for the exchange.
//
// Barriers, beside those of sm90_backward_mainloop.cuh
// - ds_pipeline has two stages, which both consumers write and both read.
// - sums_pipeline[w] has one stage, which carries consumer w's half of dQ to the adder.
// The reader of each runs the proxy fence, so that the writer need not wait for its stores.
#pragma once

#include "attention/sm90_backward_dkdv.cuh"

namespace truetile::kernels::sm90 {

template <BackwardConfig kConfig>
struct BackwardFused {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kQueries = kConfig.block_columns;
  static constexpr int kConsumers = 2;
  static constexpr int kHalfRows = kWarpgroupRows;
  static constexpr int kHalfColumns = kQueries * kConfig.head_dim / kConsumers / kHalfRows;
  static constexpr int kSumPanels = kHalfColumns / kSumPanelColumns;
  static constexpr int kSumRowBytes = kSumPanelColumns * sizeof(float);
  static constexpr bool kHalvesAreColumns = kQueries == kHalfRows;
  static_assert(kConfig.warpgroups == kConsumers);
  static_assert(kHalvesAreColumns || kQueries == kConsumers * kHalfRows);

  static constexpr int query_half(int consumer) { return kHalvesAreColumns ? 0 : consumer; }
  static constexpr int column_half(int consumer) { return kHalvesAreColumns ? consumer : 0; }

  struct Exchange {
    SmemTile<kElement, kWarpgroupRows, kQueries> ds[2][kConsumers];
    float sums[kConsumers][kSumPanels][kHalfRows * kSumPanelColumns];  // swizzled like a tile
  };

  // Where a block's dQ belongs.
  struct alignas(16) Destination {
    u32 tile;
    int column;  // negative dismisses the adder
    int head;
  };

  static constexpr u32 kDestinations = 4;  // one is written while the adder is two blocks behind

  struct Signals {
    Pipeline<2> ds_pipeline;
    Pipeline<1> sums_pipeline[kConsumers];
    Destination destinations[kConsumers][kDestinations];

    TT_DEVICE void init() {
      ds_pipeline.init(4 * kConsumers, 4 * kConsumers);
      for (auto& pipeline : sums_pipeline) pipeline.init(1, 4);
    }
  };

  using Mainloop = BackwardMainloop<kConfig, Exchange, Signals>;
  using Consumer = typename Mainloop::Consumer;
  using Step = typename Mainloop::Step;

  static TT_DEVICE void add_sums(const BackwardParams& params, typename Mainloop::Shared& shared) {
    for (u32 count = 0;; ++count) {
      const int consumer = count % kConsumers;
      Pipeline<1>& pipeline = shared.signals.sums_pipeline[consumer];
      pipeline.full[0].wait(count / kConsumers % 2);
      const auto [tile, column, head] =
          shared.signals.destinations[consumer][count / kConsumers % kDestinations];
      if (column < 0) return;
      ptx::BoxCorner corner =
          shared.scheduler[tile].column_corner(column + query_half(consumer) * kHalfRows, head);
      corner.column = column_half(consumer) * kHalfColumns;
      ptx::fence_async_proxy();
#pragma unroll
      for (const auto& panel : shared.exchange.sums[consumer]) {
        ptx::tma_add(params.query_sums, corner, ptx::shared_address(panel));
        corner.column += kSumPanelColumns;
      }
      ptx::commit_stores();
      ptx::wait_for_store_reads<0>();
      pipeline.empty[0].arrive();
    }
  }

  // A consumer's half of dQ.
  class QueryHalf {
   public:
    explicit TT_DEVICE QueryHalf(Consumer& consumer) : consumer_(consumer) {}

    // These two are for the next block to be handed over, or for the one after it.
    TT_DEVICE void reserve(bool after_next) const {
      const u32 count = count_ + after_next;
      signals().ds_pipeline.empty[count % 2].wait(~count / 2 % 2);
    }

    TT_DEVICE void share(const Operand<kQueries>& ds, bool after_next, Step step) const {
      const u32 count = count_ + after_next;
      buffer(count)[consumer_.warpgroup()].write(ds, consumer_.first_row_of_warp());
      arrive_as_warp(signals().ds_pipeline.full[count % 2]);
      announce(count, {consumer_.residents.count(), step.column, step.head});
    }

    TT_DEVICE void wait_for_ds(bool has_block) const {
      if (has_block) signals().ds_pipeline.full[count_ % 2].wait(count_ / 2 % 2);
      ptx::fence_async_proxy();
    }

    // With no block to work on it multiplies what is there: a branch would serialise the MMAs.
    TT_DEVICE void start(Accumulator<kHalfColumns>& dq) const {
      ptx::wgmma_fence();
#pragma unroll
      for (int key = 0; key < kConsumers * kWarpgroupRows; key += kMmaDepth) {
        const auto& ds = buffer(count_)[key / kWarpgroupRows];
        const auto& k = consumer_.shared.resident_head[key / kWarpgroupRows];
        const int row = key % kWarpgroupRows;
        ptx::Wgmma<kHalfColumns, kElement>::template run<ptx::Major::mn, ptx::Major::mn>(
            dq.values,
            descriptor_of(ds) + query_half(consumer_.warpgroup()) * ds.kPanelBytes +
                ds.offset(row, 0),
            descriptor_of(k) + column_half(consumer_.warpgroup()) * k.offset(0, kHalfColumns) +
                k.offset(row, 0),
            key > 0);
      }
      ptx::wgmma_commit();
    }

    TT_DEVICE void wait_for_adder() const { pipeline().empty[0].wait(~count_ & 1); }

    template <int kLater>
    TT_DEVICE void finish(Accumulator<kHalfColumns>& dq, bool has_block) {
      if (has_block) wait_for_adder();
      wait_mma<kLater>(dq);
      if (has_block) hand_over(dq);
    }

    TT_DEVICE void dismiss_adder() const {
      wait_for_adder();
      announce(count_, {.column = -1});
      arrive_as_warp(pipeline().full[0]);
    }

   private:
    TT_DEVICE void announce(u32 count, Destination destination) const {
      if (consumer_.first_row_of_warp() == 0)
        signals().destinations[consumer_.warpgroup()][count % kDestinations] = destination;
    }

    TT_DEVICE void hand_over(Accumulator<kHalfColumns>& dq) {
      arrive_as_warp(signals().ds_pipeline.empty[count_ % 2]);
      if (consumer_.boost() != 0) [[unlikely]]
        dq.scale_rows(
            {ptx::power_of_two(-consumer_.boost()), ptx::power_of_two(-consumer_.boost())});
      const int lane = ptx::fresh_lane();
      const int row = fragment_row(0, lane);
      const u32 first = (consumer_.first_row_of_warp() + row) * kSumRowBytes +
                        (place_in_sums(fragment_column(lane)) * 4 ^ row * 16);
#pragma unroll
      for (int index = 0; index < dq.kPerRow; index += 2) {
        const int column = dq.column_offset(index);
        const u32 address =
            ptx::shared_address(
                consumer_.shared.exchange.sums[consumer_.warpgroup()][column / kSumPanelColumns]) +
            (first ^ place_in_sums(column % kSumPanelColumns) * 4);
        ptx::store_pair(address, dq.at(0, index), dq.at(0, index + 1));
        ptx::store_pair(address + 8 * kSumRowBytes, dq.at(1, index), dq.at(1, index + 1));
      }
      arrive_as_warp(pipeline().full[0]);
      ++count_;
    }

    static TT_DEVICE void arrive_as_warp(ptx::Mbarrier& barrier) {
      __syncwarp();
      barrier.arrive(ptx::elect_one());
    }

    TT_DEVICE auto& buffer(u32 count) const { return consumer_.shared.exchange.ds[count % 2]; }
    TT_DEVICE Signals& signals() const { return consumer_.shared.signals; }
    TT_DEVICE Pipeline<1>& pipeline() const {
      return signals().sums_pipeline[consumer_.warpgroup()];
    }

    Consumer& consumer_;
    u32 count_ = 0;
  };

  // What a block does: it shares its own dS, and works out dQ for the block before.
  struct QueryGradient {
    static constexpr int kMmas = 1;
    // The proxy fence waits for the warp's own stores, so it is best made before those of dS. On an
    // H100 that gains 3% or more at dim 128, and loses 2% at dim 64.
    static constexpr bool kWaitsEarly = kConfig.adds_statistics() && kConfig.head_dim > 64;

    QueryHalf& half;
    Step step;
    Accumulator<kHalfColumns>& dq;

    TT_DEVICE void before_scores() {
      if (kWaitsEarly) half.wait_for_ds(!step.first);
    }
    TT_DEVICE void reserve() { half.reserve(!step.first); }
    TT_DEVICE void share(const Operand<kQueries>& ds) { half.share(ds, !step.first, step); }
    TT_DEVICE void start() {
      if (!kWaitsEarly) half.wait_for_ds(!step.first);
      half.start(dq);
    }
    TT_DEVICE void finish() { half.template finish<1>(dq, !step.first); }
  };

  static TT_DEVICE void work_on_tile(Consumer& consumer, QueryHalf& half) {
    typename KeyTile<kConfig, Mainloop>::Carries carries;
    KeyTile<kConfig, Mainloop> tile(consumer, carries);
    const int first_key = ptx::uniform(consumer.work->row);
    consumer.walk({first_key, first_key + kConfig.cta_rows()}, [&](Step step) {
      Accumulator<kHalfColumns> dq;
      tile.absorb(step, QueryGradient{half, step, dq});
      if (!step.last()) return;
      half.wait_for_ds(true);
      half.start(dq);
      half.template finish<0>(dq, true);
      consumer.residents.release_and_advance();
    });
    tile.write();
    half.wait_for_adder();  // which reads the tile's description
  }

  static TT_DEVICE void run(const BackwardParams& params) {
    Mainloop::run(
        params,
        [](Consumer& consumer) {
          QueryHalf half(consumer);
          while (consumer.receive()) work_on_tile(consumer, half);
          half.dismiss_adder();
        },
        [&](auto& shared) { add_sums(params, shared); });
  }
};

}  // namespace truetile::kernels::sm90
