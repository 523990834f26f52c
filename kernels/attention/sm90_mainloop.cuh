// The forward mainloop for Hopper, which the dense and the paged kernel share. A consumer warpgroup
// walks down the key blocks of one work tile. In each turn it issues S = Q K^T for one block and
// O += P V for the block before, and then runs the softmax of S under that second MMA.
#pragma once

#include "attention/dropout.cuh"
#include "attention/sm90_params.hpp"
#include "attention/softmax.cuh"
#include "core/sm90_pipeline.cuh"
#include "core/sm90_tile.cuh"

namespace truetile::kernels::sm90 {

// A block of values, and the panel after it, which starts with ones.
template <ForwardConfig kConfig>
struct ValuesAndOnes : SmemTile<kConfig.element, kConfig.block_keys, kConfig.value_dim> {
  SmemTile<kConfig.element, kConfig.block_keys, panel_columns(kConfig.value_dim)> ones;
};

template <ForwardConfig kConfig>
using ValueStage = conditional_t<kConfig.sums_by_mma(), ValuesAndOnes<kConfig>,
                                 SmemTile<kConfig.element, kConfig.block_keys, kConfig.value_dim>>;

// By all threads, before the CTA's first barrier.
template <ForwardConfig kConfig>
TT_DEVICE void write_ones(ValueStage<kConfig> (&stages)[kConfig.stages]) {
  if constexpr (kConfig.sums_by_mma()) {
    const u32 pair = ptx::pack<kConfig.element>(1, 1);
    for (auto& stage : stages) {
      if (threadIdx.x < kConfig.block_keys)
        ptx::store_four_words(stage.ones.place(threadIdx.x, 0).address, {pair, pair, pair, pair});
    }
    ptx::fence_async_proxy();
  }
}

// A block whose speculation fails takes twice as long. Values that were e4m3 leave room for a
// window so wide that even extremely peaked logits hardly ever outgrow it.
constexpr WindowBounds bounds_of(const ForwardConfig& config) {
  return config.speculates() ? WindowBounds{-80, 0} : usual_bounds(config.element);
}

// `Shared` has the stages `k` and `v`, and their barriers `k_pipeline` and `v_pipeline`.
// With `kWaitsAhead`, the wait for the next keys lies under P V, which suits keys that are in L2.
template <ForwardConfig kConfig, class Shared, bool kWaitsAhead, bool kInHalves = false>
class ForwardMainloop {
 public:
  using Softmax = OnlineSoftmax<kConfig.element, !kConfig.sums_by_mma(), bounds_of(kConfig)>;
  using Output = Accumulator<kConfig.output_columns()>;

  // `warp` is counted from the first consumer.
  TT_DEVICE ForwardMainloop(Shared& shared, int warp, const u32& part_steps)
      : shared_(shared),
        part_steps_(part_steps),
        warp_(warp),
        ping_pong_(warp / 4),
        keys_(shared.k_pipeline),
        values_(shared.v_pipeline) {}

  // Lets key blocks go by that only other warpgroups need. The turn is passed before waiting,
  // since the producer may be waiting for a stage that a later warpgroup frees in its turn.
  TT_DEVICE void skip(int blocks) {
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      pass_turn();
      keys_.wait_until_full();
      values_.wait_until_full();
      sync_warpgroup(warp_ / 4);
      keys_.release_and_advance();
      values_.release_and_advance();
    }
  }

  // In place of attend(), for a warpgroup that sees no block.
  TT_DEVICE void pass_turn() {
    ping_pong_.wait();
    ping_pong_.signal();
  }

  // Walks down from the block at `key`. `modify(scores, key)` applies all that comes before
  // softmax, `release_q()` runs once Q has been read for the last time, and `wind_up()` under the
  // last MMA. With a bias, `fill(scores, stage)` gives the scores their start. `source.draw()` runs
  // under Q K^T, and gives what dropout keeps of the block, or the factors of its int8 scores.
  //
  // Takes one turn more than there are blocks: each turn starts Q K^T for one block and P V for
  // the block before.
  TT_DEVICE void attend(
      const SmemTile<kConfig.key_element(), kWarpgroupRows, kConfig.head_dim>& q_tile, int key,
      int blocks, Softmax& softmax, Output& output, auto modify, const auto& source, auto release_q,
      auto wind_up, auto... fill) {
    const int last_key = key - (blocks - 1) * kKeys;
    const Resident<kConfig.key_element(), kHeadDim, kConfig.held_columns()> q(
        q_tile, warp_ % 4 * kWarpRows);
    Accumulator<kKeys> scores;
    Accumulator<kKeys, int> integers;
    auto& products = choose<kInt8>(integers, scores);
    Operand<kKeys> probs;
    SoftmaxCarry<kElement> carry;
    Carry<kConfig.output_columns() / 2> output_carry;

    const auto start_scores = [&] {
      (fill(scores, keys_.stage()), ...);
      if constexpr (sizeof...(fill) > 0) ptx::pin(scores.values);
      ping_pong_.wait();
      if constexpr (kInt8) shared_.biased_sums.start(integers);
      start_mma_transposed<(kInt8 || sizeof...(fill) > 0)>(products, q, shared_.k[keys_.stage()]);
    };
    // The source is a parameter because NVRTC 12.3 would check a capture in discarded branches.
    const auto finish_scores = [&]<bool kFirstBlock>(const auto& from) {
      const auto drawn = from.template draw<kKeys>(key);
      wait_mma<kFirstBlock ? 0 : 1>(products);
      keys_.release_and_advance();
      if (kConfig.held_columns() == kHeadDim ? kFirstBlock : key == last_key) release_q();
      if (kWaitsAhead && key != last_key) keys_.wait_until_full();
      if constexpr (!kInt8) modify(scores, key);
      return drawn;
    };
    const auto absorb = [&]<bool kFirstBlock>(const auto& drawn) {
      if constexpr (!kInt8) {
        softmax.template absorb<kFirstBlock, !kSpeculates>(scores, carry);
        drawn.keep(scores);
      } else if constexpr (kFirstBlock) {  // no other is masked
        scores.for_each(
            [&](float& score, int row, int index) { score = unbiased(integers.at(row, index)); });
        scores.scale_rows(drawn.of_row);
        modify(scores, key);
        softmax.template absorb<true>(scores, carry);
      } else {
        softmax.absorb(integers, drawn.of_row, scores, carry);
      }
    };
    const auto start_output = [&] {
      values_.wait_until_full();
      const auto& block = reinterpret_cast<SmemTile<kElement, kKeys, kConfig.output_columns()>&>(
          shared_.v[values_.stage()]);
      if constexpr (kInHalves) {
        start_mma_accumulate_in_halves(output, probs, block);
      } else {
        start_mma_accumulate(output, probs, block);
      }
    };
    const auto finish_output = [&] {
      wait_mma<0>(output, probs);
      values_.release_and_advance();
    };

    keys_.wait_until_full();
    start_scores();
    ping_pong_.signal();
    absorb.template operator()<true>(finish_scores.template operator()<true>(source));
    scores.template round_into<kElement>(probs);

    const auto step = [&] {
      key -= kKeys;
      if (!kWaitsAhead) keys_.wait_until_full();
      start_scores();
      start_output();
      ping_pong_.signal();
      const auto drawn = finish_scores.template operator()<false>(source);
      if constexpr (kSpeculates) {
        finish_output();
        if (softmax.speculate(scores, probs)) [[likely]]
          return;
        ptx::pin(scores.values);  // or the compiler keeps what the speculation made of them
      }
      absorb.template operator()<false>(drawn);
      // ptxas lifts this wait above the exponentials and interleaves them with what follows.
      // Holding it down gains nothing: the other warpgroups fill the tensor cores anyway.
      if constexpr (!kSpeculates) finish_output();
      scores.template round_into<kElement>(probs);
      softmax.rescale(output);
    };
    in_parts(
        blocks - 1, part_blocks<kKeys>(part_steps_),
        [&](int count) {
#pragma unroll 1
          for (const int end = key - count * kKeys; key != end;) step();
        },
        [&](bool first, bool last) {
          output_carry.take(output.values, first, last, softmax.end_part(carry, first, last));
        });

    ping_pong_.wait();
    start_output();
    ping_pong_.signal();
    wind_up();
    finish_output();
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kKeys = kConfig.block_keys;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr bool kInt8 = kConfig.keys == KeyForm::int8;
  static constexpr bool kSpeculates = kConfig.speculates();

  Shared& shared_;
  const u32& part_steps_;
  int warp_;
  PingPongBarrier<kConfig.warpgroups> ping_pong_;
  PipelineState<kConfig.stages, kConfig.cluster_size> keys_;
  PipelineState<kConfig.stages, kConfig.cluster_size> values_;
};

}  // namespace truetile::kernels::sm90
