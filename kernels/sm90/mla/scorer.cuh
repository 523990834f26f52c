// The warpgroup of the MLA kernel that holds Q, and turns blocks of keys into weights.
#pragma once

#include "common/mask.cuh"
#include "sm90/mla/shared.cuh"
#include "sm90/paged/half_queries.cuh"
#include "sm90/turns.cuh"

#ifndef EAGER
#define EAGER 0
#endif
#ifndef EARLY
#define EARLY 1
#endif
#ifndef GROUP
#define GROUP 0
#endif
#ifndef STAMP
#define STAMP(i)
#endif
#ifndef TURN
#define TURN 35
#endif

namespace truetile::kernels::sm90 {

template <MlaConfig kConfig>
class MlaScorer {
 public:
  TT_DEVICE MlaScorer(const MlaParams& params, MlaShared<kConfig>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        ring_(shared.ring),
        ends_(shared.ends_ring) {}

  TT_DEVICE void run() {
    ItemCursor(shared_.board).for_each([&](const Item& item) {
      OnlineSoftmax softmax(1);
      if (ptx::uniform(item.steps) > 0) softmax = score(item);
      end_rows(item, softmax.finish());
    });
  }

 private:
  using Queries = Operand<kHeldQueryColumns>;
  static constexpr Element kElement = kConfig.product_element();
  static constexpr int kSlices = kMlaKeyColumns / kMmaDepth;
  static constexpr int kHeldSlices = kHeldQueryColumns / kMmaDepth;

  // The slice of Q K^T behind which the block before gets the tensor cores.
  static constexpr int kTurnSlice = TURN;

  TT_DEVICE int warp_row(const Item& item) const {
    return shared_.first_row(item) + warp_ * kWarpRows;
  }

  // Returns a further factor of the scores.
  TT_DEVICE float take_queries(Queries& q) {
    const int lane = ptx::fresh_lane();
    int stages[kQueryStages];
#pragma unroll
    for (int& stage : stages) {
      ring_.wait_until_full();
      stage = ring_.stage();
      ring_.advance();
    }
    MlaStage& tile = shared_.stages[warp_ < 2 ? stages[0] : stages[1]];
    const int row = warp_ % 2 * kWarpRows;
    float factor = 1;
    if constexpr (kElement != kConfig.element) factor = bfloat16_to_float16(tile, row);
    const auto start = tile.place(row + lane % 16, lane / 16 * 8);
    Operand<kMlaKeyColumns - kHeldQueryColumns> rest;
#pragma unroll
    for (int slice = kHeldSlices; slice < kSlices; ++slice)
      ptx::load_matrices(rest.slices[slice - kHeldSlices], start.further(slice * kMmaDepth));
    shared_.rest_of_q.write(rest, warp_ * kWarpRows);
#pragma unroll
    for (int slice = 0; slice < kHeldSlices; ++slice)
      ptx::load_matrices(q.slices[slice], start.further(slice * kMmaDepth));
    ptx::fence_async_proxy();
    __syncwarp();
#pragma unroll
    for (const int stage : stages) {
      shared_.weighed[stage].arrive(lane == 0);
      give_turn(stage);
    }
    return factor;
  }

  TT_DEVICE OnlineSoftmax score(const Item& item) {
    Queries q;
    const float scale = params_.scale * value_of(params_.cache.scale, 0) * take_queries(q);
    OnlineSoftmax softmax(params_.scales_first ? kLog2E : scale * kLog2E);
    const Band& band = item.request.band;
    int key = ptx::uniform(item.top_key);
    const int last_key = key - (ptx::uniform(item.steps) - 1) * kMlaKeys;
    // The blocks above this key need more than softmax.
    const int plain_key = params_.scales_first ? -1 : ptx::uniform(band.keys_of(0).end) - kMlaKeys;
    const u32 lane = ptx::fresh_lane();
    const auto weights_place =
        shared_.stages[0].place(lane / 16 * 8 + lane % 8, warp_ * kWarpRows + lane / 8 % 2 * 8);
    u32 corrections_place = ptx::shared_address(&shared_.corrections[0][warp_ * 8 + lane / 4]);
    ptx::pin(corrections_place);

    int before = -1;
    if (EARLY && kConfig.in_turns) ring_.wait_until_full();
#pragma unroll 1
    for (; key >= last_key; key -= kMlaKeys) {
      const int stage = ring_.stage();
      Accumulator<kMlaKeys> scores;
      STAMP(0);
      if (!(EARLY && kConfig.in_turns)) ring_.wait_until_full();
      STAMP(1);
      start_scores(scores, q, shared_.stages[stage], before);
      ring_.advance();
      if (EARLY && kConfig.in_turns && key != last_key) ring_.wait_until_full();
      STAMP(2);
      if (GROUP && kConfig.in_turns) {
        ptx::wgmma_wait<1>();
        give_turn(before);
      }
      finish_product<0>(scores);
      STAMP(3);
      if (key > plain_key) [[unlikely]] {
        if (params_.scales_first) scores.scale_rows({scale, scale});
        BandMask(band, {0, band.queries}, warp_row(item), params_.schedule.heads.group.value)
            .apply(scores, key, -ptx::infinity());
      }
      if (EAGER)
        softmax.absorb(scores);
      else
        softmax.absorb_lazily(scores);
      Operand<kMlaKeys> weights;
      scores.template round_into<kElement>(weights);
      STAMP(4);

      const float2 corrections = softmax.corrections();
      ptx::store_pair(corrections_place + stage * sizeof(shared_.corrections[0]), corrections.x,
                      corrections.y);
      sync_warpgroup(0);  // all four warps have read the columns that the weights replace
#pragma unroll
      for (int slice = 0; slice < kMlaKeys / kMmaDepth; ++slice) {
        ptx::store_matrices_transposed(weights_place.address + stage * MlaStage::kBytes +
                                           MlaStage::offset(slice * kMmaDepth, kLatentColumns),
                                       weights.slices[slice]);
      }
      __syncwarp();
      shared_.weighed[stage].arrive(lane == 0);
      before = stage;
      STAMP(5);
    }
    give_turn(before);
    return softmax;
  }

  TT_DEVICE void start_scores(Accumulator<kMlaKeys>& scores, const Queries& q,
                              const MlaStage& block, int stage_before) const {
    const auto& rest = shared_.rest_of_q;
    ptx::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const auto multiply = [&](const auto& queries) {
        ptx::Wgmma<kMlaKeys, kElement>::template run<ptx::Major::k>(
            scores.values, queries, block.descriptor() + block.offset(0, slice * kMmaDepth),
            slice > 0);
      };
      if (slice < kHeldSlices) {
        multiply(q.slices[slice]);
      } else {
        multiply(rest.descriptor() + rest.offset(0, (slice - kHeldSlices) * kMmaDepth));
      }
      if (slice == kTurnSlice) {
        if (GROUP)
          ptx::wgmma_commit();
        else
          give_turn(stage_before);
      }
    }
    ptx::wgmma_commit();
  }

  TT_DEVICE void give_turn(int stage) const {
    if (kConfig.in_turns)
      shared_.turns[stage].arrive(stage >= 0 && threadIdx.x % kWarpgroupThreads == 0);
  }

  TT_DEVICE void end_rows(const Item& item, const RowTotals& totals) {
    RowEnd ends[kThreadRows];
    write_statistics(params_, item, {item, warp_row(item), params_.schedule.heads.group}, totals,
                     params_.cache.scale, ends);
    ends_.wait_until_empty();
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i)
      shared_.ends[warp_ * kWarpRows + fragment_row(i, lane)] = ends[i];
    __syncwarp();
    ends_.full().arrive(lane == 0);
    ends_.advance();
  }

  const MlaParams& params_;
  MlaShared<kConfig>& shared_;
  int warp_;
  typename MlaShared<kConfig>::Cursor ring_;
  RingCursor<1> ends_;
};

}  // namespace truetile::kernels::sm90
