// The warpgroup of the MLA kernel that holds Q, and turns blocks of keys into weights.
#pragma once

#include "common/mask.cuh"
#include "sm90/mla/shared.cuh"
#include "sm90/paged/half_queries.cuh"
#include "sm90/turns.cuh"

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

  // Where the thread writes for the first stage.
  struct Places {
    u32 weights;
    u32 corrections;
  };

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
    const float scale = params_.scale * value_of(params_.cache.scale, 0, 0) * take_queries(q);
    OnlineSoftmax softmax(params_.scales_first ? kLog2E : scale * kLog2E);
    const Band& band = item.request.band;
    int key = ptx::uniform(item.top_key);
    const int last_key = key - (ptx::uniform(item.steps) - 1) * kMlaKeys;
    // The blocks above this key need more than softmax.
    const int plain_key = params_.scales_first ? -1 : ptx::uniform(band.keys_of(0).end) - kMlaKeys;
    const Places places = find_places();

    SoftmaxCarry<kElement> carry;
    int stage = -1;
    ring_.wait_until_full();
    const auto score_block = [&] {
      Accumulator<kMlaKeys> scores;
      start_scores(scores, q, shared_.stages[ring_.stage()]);
      give_turn(stage);
      stage = ring_.stage();
      ring_.advance();
      // Under the product, since even a barrier that is ready takes over 100 cycles to say so.
      if (key != last_key) ring_.wait_until_full();
      finish_product<0>(scores);
      if (key > plain_key) [[unlikely]] {
        if (params_.scales_first) scores.scale_rows({scale, scale});
        BandMask(band, {0, band.queries}, warp_row(item), params_.schedule.heads.group.value)
            .apply(scores, key, -ptx::infinity());
      }
      softmax.absorb(scores, carry);
      hand_over(scores, softmax.corrections(), places, stage);
    };
    in_parts(
        ptx::uniform(item.steps), part_blocks<kMlaKeys>(params_.part_steps),
        [&](int count) {
#pragma unroll 1
          for (const int end = key - count * kMlaKeys; key != end; key -= kMlaKeys) score_block();
        },
        [&](bool first, bool last) {
          const float2 factors = softmax.end_part(carry, first, last);
          send({{.factor = factors.x}, {.factor = factors.y}});
        });
    give_turn(stage);
    return softmax;
  }

  TT_DEVICE void start_scores(Accumulator<kMlaKeys>& scores, const Queries& q,
                              const MlaStage& block) const {
    const auto multiply = [&](const auto& queries, int column) {
      ptx::Wgmma<kMlaKeys, kElement>::template run<ptx::Major::k>(
          scores.values, queries, block.descriptor() + block.offset(0, column), column > 0);
    };
    const auto& rest = shared_.rest_of_q;
    ptx::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < kHeldSlices; ++slice) multiply(q.slices[slice], slice * kMmaDepth);
#pragma unroll
    for (int column = kHeldQueryColumns; column < kMlaKeyColumns; column += kMmaDepth)
      multiply(rest.descriptor() + rest.offset(0, column - kHeldQueryColumns), column);
    ptx::wgmma_commit();
  }

  TT_DEVICE Places find_places() const {
    const u32 lane = ptx::fresh_lane();
    const u32 key = lane / 16 * 8 + lane % 8;
    Places places = {shared_.stages[0].place(key, warp_ * kWarpRows + lane / 8 % 2 * 8).address,
                     ptx::shared_address(&shared_.corrections[0][warp_ * 8 + lane / 4])};
    ptx::pin(places.corrections);
    return places;
  }

  TT_DEVICE void hand_over(const Accumulator<kMlaKeys>& weights, float2 corrections, Places places,
                           int stage) const {
    Operand<kMlaKeys> rounded;
    weights.template round_into<kElement>(rounded);
    ptx::store_pair(places.corrections + stage * sizeof(shared_.corrections[0]), corrections.x,
                    corrections.y);
    sync_warpgroup(0);  // all four warps have read the columns that the weights replace
#pragma unroll
    for (int key = 0; key < kMlaKeys; key += kMmaDepth) {
      ptx::store_matrices_transposed(
          places.weights + stage * MlaStage::kBytes + MlaStage::offset(key, kLatentColumns),
          rounded.slices[key / kMmaDepth]);
    }
    __syncwarp();
    shared_.weighed[stage].arrive(ptx::lane() == 0);
  }

  // A negative stage is none.
  TT_DEVICE void give_turn(int stage) const {
    shared_.turns[larger(stage, 0)].arrive(stage >= 0 && threadIdx.x % kWarpgroupThreads == 0);
  }

  TT_DEVICE void end_rows(const Item& item, const RowTotals& totals) {
    RowEnd ends[kThreadRows];
    write_statistics(params_, item, {item, warp_row(item), params_.schedule.heads.group}, totals,
                     params_.cache.scale, ends);
    send(ends);
  }

  // To the outputs, at the end of an item or of a part.
  TT_DEVICE void send(const RowEnd (&ends)[kThreadRows]) {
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
