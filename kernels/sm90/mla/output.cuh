// A warpgroup of the MLA kernel that sums half of the columns of the weighted values.
#pragma once

#include "sm90/mla/shared.cuh"
#include "sm90/turns.cuh"

namespace truetile::kernels::sm90 {

template <MlaConfig kConfig>
class MlaOutput {
 public:
  // `warp` is counted from the first of these warpgroups.
  TT_DEVICE MlaOutput(const MlaParams& params, MlaShared<kConfig>& shared, int warp)
      : value_dim_(params.results.value_dim),
        part_steps_(params.part_steps),
        shared_(shared),
        warp_(warp),
        ring_(shared.ring),
        ends_(shared.ends_ring) {}

  TT_DEVICE void run() {
    ItemCursor(shared_.board).for_each([&](const Item& item) {
      const int steps = ptx::uniform(item.steps);
      if (steps > 0) release_queries();
      Accumulator<kColumns> output = {};
      Carry<kColumns / 2> carry;
      RowEnd ends[kThreadRows];
      in_parts(
          steps, part_blocks<kMlaKeys>(part_steps_),
          [&](int count) {
#pragma unroll 1
            for (; count > 0; --count) add_block(output);
          },
          [&](bool first, bool last) {
            receive(ends);
            carry.take(output.values, first, last, {ends[0].factor, ends[1].factor});
          });
      receive(ends);
      write_rows<kConfig.element>(ends, output, first_column(), value_dim_);
    });
  }

 private:
  static constexpr int kColumns = kLatentColumns / kOutputWarpgroups;

  TT_DEVICE int first_column() const { return warp_ / 4 * kColumns; }
  TT_DEVICE void wait_until_weighed() const { shared_.weighed[ring_.stage()].wait(ring_.parity()); }

  TT_DEVICE void release_queries() {
#pragma unroll
    for (int i = 0; i < kQueryStages; ++i) {
      wait_until_weighed();
      sync_warpgroup(1 + warp_ / 4);
      ring_.release_and_advance();
    }
  }

  // In two halves: see start_accumulating_in_halves().
  TT_DEVICE void add_block(Accumulator<kColumns>& output) {
    wait_until_weighed();
    const float2 corrections = shared_.corrections[ring_.stage()][warp_ % 4 * 8 + ptx::lane() / 4];
    ptx::fence_async_proxy();  // for the scorer's weights, which has no time to wait for it
    if (ptx::any_lane(corrections.x != 1 || corrections.y != 1))
      output.scale_rows({corrections.x, corrections.y});
    shared_.turns[ring_.stage()].wait(ring_.parity());

    const MlaStage& block = shared_.stages[ring_.stage()];
    const ptx::Descriptor weights = block.descriptor() + block.offset(0, kLatentColumns);
    const ptx::Descriptor values = block.descriptor() + block.offset(0, first_column());
    auto& halves = reinterpret_cast<float (&)[2][kColumns / 4]>(output.values);
    ptx::pin(output.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kMlaKeys / kMmaDepth; ++i) {
      const int key = i / 2 * kMmaDepth;
      ptx::Wgmma<kColumns / 2, kConfig.product_element()>::template run<ptx::Major::mn,
                                                                        ptx::Major::mn>(
          halves[i % 2], weights + block.offset(key, 0),
          values + block.offset(key, i % 2 * kColumns / 2), true);
    }
    ptx::wgmma_commit();
    finish_product<0>(output);
    ring_.release_and_advance();
  }

  TT_DEVICE void receive(RowEnd (&ends)[kThreadRows]) {
    ends_.wait_until_full();
    const int lane = ptx::fresh_lane();
    const RowEnd* const own = shared_.ends + warp_ % 4 * kWarpRows;
    for (int i = 0; i < kThreadRows; ++i) ends[i] = own[fragment_row(i, lane)];
    __syncwarp();
    ends_.empty().arrive(lane == 0);
    ends_.advance();
  }

  int value_dim_;  // read at run time: its branches keep ptxas from spilling as it reorders the
                   // stores
  const u32& part_steps_;
  MlaShared<kConfig>& shared_;
  int warp_;
  typename MlaShared<kConfig>::Cursor ring_;
  RingCursor<1> ends_;
};

}  // namespace truetile::kernels::sm90
