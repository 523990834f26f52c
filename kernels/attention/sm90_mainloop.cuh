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

// `Shared` has the stages `k` and `v`, and their barriers `k_pipeline` and `v_pipeline`.
// With `kWaitsAhead`, the wait for the next keys lies under P V, which suits keys that are in L2.
template <ForwardConfig kConfig, class Shared, bool kWaitsAhead, bool kInHalves = false>
class ForwardMainloop {
 public:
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
  // last MMA. With a bias, `fill(scores, stage)` gives the scores their start.
  //
  // Takes one turn more than there are blocks: each turn starts Q K^T for one block and P V for
  // the block before.
  TT_DEVICE void attend(const SmemTile<kConfig.element, kWarpgroupRows, kConfig.head_dim>& q_tile,
                        int key, int blocks, OnlineSoftmax<kConfig.element>& softmax,
                        Accumulator<kConfig.value_dim>& output, auto modify, const auto& dropout,
                        auto release_q, auto wind_up, auto... fill) {
    const int last_key = key - (blocks - 1) * kKeys;
    const Resident<kElement, kHeadDim, kConfig.held_columns()> q(q_tile, warp_ % 4 * kWarpRows);
    Accumulator<kKeys> scores;
    Operand<kKeys> probs;
    SoftmaxCarry<kElement> carry;
    Carry<kConfig.value_dim / 2> output_carry;

    const auto start_scores = [&] {
      (fill(scores, keys_.stage()), ...);
      if constexpr (sizeof...(fill) > 0) ptx::pin(scores.values);
      ping_pong_.wait();
      start_mma_transposed<(sizeof...(fill) > 0)>(scores, q, shared_.k[keys_.stage()]);
    };
    const auto softmax_step = [&]<bool kFirstBlock> {
      const auto kept = dropout.template draw<kKeys>(key);
      wait_mma<kFirstBlock ? 0 : 1>(scores);
      keys_.release_and_advance();
      if (kConfig.held_columns() == kHeadDim ? kFirstBlock : key == last_key) release_q();
      if (kWaitsAhead && key != last_key) keys_.wait_until_full();
      modify(scores, key);
      softmax.template absorb<kFirstBlock, true>(scores, carry);
      kept.keep(scores);
    };
    const auto start_output = [&] {
      values_.wait_until_full();
      if constexpr (kInHalves) {
        start_mma_accumulate_in_halves(output, probs, shared_.v[values_.stage()]);
      } else {
        start_mma_accumulate(output, probs, shared_.v[values_.stage()]);
      }
    };
    const auto finish_output = [&] {
      wait_mma<0>(output, probs);
      values_.release_and_advance();
    };

    keys_.wait_until_full();
    start_scores();
    ping_pong_.signal();
    softmax_step.template operator()<true>();
    scores.template round_into<kElement>(probs);

    const auto step = [&] {
      key -= kKeys;
      if (!kWaitsAhead) keys_.wait_until_full();
      start_scores();
      start_output();
      ping_pong_.signal();
      softmax_step.template operator()<false>();
      // ptxas lifts this wait above the exponentials and interleaves them with what follows.
      // Holding it down gains nothing: the other warpgroups fill the tensor cores anyway.
      finish_output();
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

  Shared& shared_;
  const u32& part_steps_;
  int warp_;
  PingPongBarrier<kConfig.warpgroups> ping_pong_;
  PipelineState<kConfig.stages, kConfig.cluster_size> keys_;
  PipelineState<kConfig.stages, kConfig.cluster_size> values_;
};

}  // namespace truetile::kernels::sm90
