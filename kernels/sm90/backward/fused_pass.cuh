// All three gradients in one pass: the key pass, and for each block of queries
//   dQ += dS K
// over the block's 128 keys, added to float32 sums in global memory in no fixed order. That is five
// products where the two passes take seven, for the price of zeroing and rounding the sums.
//
// Each consumer leaves its dS^T in shared memory, and takes one 64 x 64 half of dQ.
//
// Barriers
//   written[b]  both consumers' dS^T is in buffer b. No barrier frees a buffer: a consumer that has
//               filled the other one is done with this one.
#pragma once

#include "sm90/backward/key_pass.cuh"

namespace truetile::kernels::sm90 {

template <BackwardConfig kConfig>
struct FusedPass {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kQueries = kConfig.block_columns;
  static constexpr int kConsumers = 2;
  static constexpr int kHalf = 64;
  static constexpr bool kHalvesAreColumns = kConfig.head_dim == 2 * kHalf;
  static_assert(kConfig.warpgroups == kConsumers && kConfig.staging_columns == 2 * kHalf);
  static_assert(kQueries * kConfig.head_dim == kConsumers * kHalf * kHalf);

  struct Exchange {
    SharedTile<kWarpgroupRows, kQueries> ds[2][kConsumers];
  };

  struct Signals {
    ptx::Mbarrier written[2];

    TT_DEVICE void init() {
      for (auto& barrier : written) barrier.init(4 * kConsumers);
    }
  };

  using Pipeline = BackwardPipeline<kConfig, Exchange, Signals>;
  using Consumer = typename Pipeline::Consumer;
  using Step = typename Pipeline::Step;

  class QueryAdder {
   public:
    explicit TT_DEVICE QueryAdder(Consumer& consumer) : consumer_(consumer) {}

    TT_DEVICE void share(const Operand<kQueries>& ds) const {
      buffer()[consumer_.warpgroup()].write(ds, consumer_.first_row_of_warp());
      ptx::fence_async_proxy();
      __syncwarp();
      written().arrive(ptx::elect_one());
    }

    TT_DEVICE void start(Accumulator<kHalf>& dq) const {
      written().wait(count_ / 2 % 2);
      ptx::wgmma_fence();
#pragma unroll
      for (int key = 0; key < kConsumers * kWarpgroupRows; key += kMmaDepth) {
        const auto& ds = buffer()[key / kWarpgroupRows];
        const auto& k = consumer_.shared.resident_head[key / kWarpgroupRows];
        const int row = key % kWarpgroupRows;
        ptx::Wgmma<kHalf, kElement>::template run<ptx::Major::mn, ptx::Major::mn>(
            dq.values, ds.descriptor() + query_half() * ds.kPanelBytes + ds.offset(row, 0),
            k.descriptor() + column_half() * k.kPanelBytes + k.offset(row, 0), key > 0);
      }
      ptx::wgmma_commit();
    }

    // Through the warp's staging panels, whose rows here are 32 floats.
    TT_DEVICE void add(Accumulator<kHalf>& dq, Step step) {
      auto& panels = consumer_.staging().template panels<kHalf>();
      const int lane = ptx::fresh_lane();
      const int row = fragment_row(0, lane);
      const u32 first = row * 128 + (place_in_sums(fragment_column(lane)) * 4 ^ row * 16);
      ptx::wait_for_store_reads<0>();
      __syncwarp();
#pragma unroll
      for (int index = 0; index < dq.kPerRow; index += 2) {
        const int column = dq.column_offset(index);
        const u32 address = panels[column / kSumPanelColumns].address() +
                            (first ^ place_in_sums(column % kSumPanelColumns) * 4);
        ptx::store_pair(address, dq.at(0, index), dq.at(0, index + 1));
        ptx::store_pair(address + 8 * 128, dq.at(1, index), dq.at(1, index + 1));
      }
      ptx::fence_async_proxy();
      __syncwarp();
      if (ptx::elect_one()) {
        ptx::BoxCorner corner = consumer_.work->column_corner(
            step.column + query_half() * kHalf + consumer_.first_row_of_warp(), step.head);
#pragma unroll
        for (int panel = 0; panel < 2; ++panel) {
          corner.column = column_half() * kHalf + panel * kSumPanelColumns;
          ptx::tma_add(consumer_.params.query_sums, corner, panels[panel].address());
        }
      }
      ++count_;
    }

   private:
    TT_DEVICE int query_half() const { return kHalvesAreColumns ? 0 : consumer_.warpgroup(); }
    TT_DEVICE int column_half() const { return kHalvesAreColumns ? consumer_.warpgroup() : 0; }
    TT_DEVICE auto& buffer() const { return consumer_.shared.exchange.ds[count_ % 2]; }
    TT_DEVICE ptx::Mbarrier& written() const {
      return consumer_.shared.signals.written[count_ % 2];
    }

    Consumer& consumer_;
    u32 count_ = 0;
  };

  static TT_DEVICE void work_on_tile(Consumer& consumer, QueryAdder& adder) {
    KeyTile<kConfig, Pipeline> tile(consumer);
    const int first_key = ptx::uniform(consumer.work->row);
    consumer.walk({first_key, first_key + kConfig.block_rows()}, [&](Step step) {
      Accumulator<kHalf> dq;
      tile.template absorb<1>(
          step, [&](const auto& ds) { adder.share(ds); }, [&] { adder.start(dq); });
      finish_product<0>(dq);
      if (step.last) consumer.residents.release_and_advance();
      adder.add(dq, step);
    });
    tile.write();
  }

  static TT_DEVICE void run(const BackwardParams& params) {
    Pipeline::run(params, [](Consumer& consumer) {
      QueryAdder adder(consumer);
      while (consumer.receive()) work_on_tile(consumer, adder);
    });
  }
};

}  // namespace truetile::kernels::sm90
