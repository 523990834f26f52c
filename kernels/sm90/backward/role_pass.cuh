// dK and dV for wide heads. The two consumers keep the same 64 keys, and split the work by role:
//   the first   S^T = K Q^T      P     dV += P^T dO
//   the second  dP^T = V dO^T    dS    dK += dS^T Q
// Each thread of the first hands its P to its twin in the second. That sets the two half a block
// apart, so the arithmetic of one runs under the products of the other.
//
// Registers: one gradient (dim / 2) + one block (block_columns / 2), and held columns / 4.
#pragma once

#include "sm90/backward/pipeline.cuh"

namespace truetile::kernels::sm90 {

template <BackwardConfig kConfig>
struct RolePass {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kQueries = kConfig.block_columns;
  static_assert(kConfig.warpgroups == 2);

  // One block of float32, guarded by two named barriers.
  class Handover {
   public:
    static TT_DEVICE void open() { ptx::named_barrier_arrive(kEmpty, kThreads); }

    TT_DEVICE void send(const Accumulator<kQueries>& block) {
      ptx::named_barrier_sync(kEmpty, kThreads);
#pragma unroll
      for (int i = 0; i < 4 * kQuads; i += 4) {
        own(i / 4) = {block.values[i], block.values[i + 1], block.values[i + 2],
                      block.values[i + 3]};
      }
      ptx::named_barrier_arrive(kFull, kThreads);
    }

    TT_DEVICE void multiply(Accumulator<kQueries>& block) {
      ptx::named_barrier_sync(kFull, kThreads);
#pragma unroll
      for (int i = 0; i < 4 * kQuads; i += 4) {
        const float4 factors = own(i / 4);
        block.values[i] *= factors.x;
        block.values[i + 1] *= factors.y;
        block.values[i + 2] *= factors.z;
        block.values[i + 3] *= factors.w;
      }
      open();
    }

   private:
    static constexpr int kEmpty = kFirstSharedBarrier + 2;  // after the turns
    static constexpr int kFull = kEmpty + 1;
    static constexpr int kThreads = 2 * kWarpgroupThreads;
    static constexpr int kQuads = kQueries / 8;

    TT_DEVICE float4& own(int quad) { return quads_[quad][threadIdx.x % kWarpgroupThreads]; }

    float4 quads_[kQuads][kWarpgroupThreads];
  };

  using Pipeline = BackwardPipeline<kConfig, Handover>;
  using Consumer = typename Pipeline::Consumer;
  using Step = typename Pipeline::Step;

  // Works through one head's blocks. A turn accumulates one block into `gradient` and starts the
  // next, so there is one more turn than there are blocks. `convert` makes the operand of a block.
  template <int kDim>
  static TT_DEVICE void relay(Consumer& consumer, Step& step, Accumulator<kDim>& gradient,
                              auto ready, auto start_block, auto convert, auto& cursor,
                              const auto& stages) {
    Accumulator<kQueries> block;
    Operand<kQueries> operand;
    const auto start_gradient = [&] {
      cursor.wait_until_full();
      consumer.turns.take();
      start_accumulating<kElement>(gradient, operand, stages[cursor.stage()]);
    };
    const auto finish_block = [&] {
      finish_product<0>(block);
      convert(block, step);
      block.template round_into<kElement>(operand);
    };

    ready(block);
    consumer.turns.take();
    start_block(block);
    consumer.turns.pass();
    finish_block();
#pragma unroll 1
    while (step.next()) {
      ready(block);
      start_gradient();
      start_block(block);
      consumer.turns.pass();
      finish_product<1>(gradient, operand);
      cursor.release_and_advance();
      finish_block();
    }
    start_gradient();
    consumer.turns.pass();
    finish_product<0>(gradient, operand);
    cursor.release_and_advance();
  }

  static TT_DEVICE void value_gradients(Consumer& consumer) {
    const ScoreParams& scores = consumer.params.scores;
    const BandMask mask(consumer.band(), consumer.rows, consumer.warp_row());
    const auto k = consumer.resident_head();
    Accumulator<kConfig.value_dim> dv = {};

    ColumnLogSums<kQueries> log_sums;
    const auto start_scores = [&](Accumulator<kQueries>& weights) {
      consumer.heads.wait_until_full();
      log_sums.read(consumer.log_sums());
      start_product_transposed<kElement>(weights, k, consumer.streamed_head());
    };
    const auto weigh = [&](Accumulator<kQueries>& weights, Step step) {
      consumer.release_residents_after(step, kConfig.held_head_dim == kConfig.head_dim);
      Accumulator<kQueries> chain;
      if constexpr (kConfig.modifies_scores) {
        chain.for_each([](float& value, int, int) { value = 1; });
        modify_scores(weights, chain, consumer.modifier(step), scores, step.column);
      }
      recover_weights(weights, log_sums, scores.to_log2);
      mask.apply(weights, step.column, 0);
      if constexpr (kConfig.modifies_scores) chain.multiply_by(weights);
      consumer.shared.exchange.send(kConfig.modifies_scores ? chain : weights);
      consumer.heads.release_and_advance();  // sending has waited for every warp's statistics
    };
    consumer.walk(consumer.rows, [&](Step& step) {
      relay(
          consumer, step, dv, [](auto&) {}, start_scores, weigh, consumer.values,
          consumer.shared.value);
    });
    consumer.write(dv, 1, consumer.params.value_gradient);
  }

  static TT_DEVICE void key_gradients(Consumer& consumer) {
    const auto v = consumer.resident_value();
    Accumulator<kConfig.head_dim> dk = {};

    const auto shift = [&](Accumulator<kQueries>& gradients) {
      consumer.values.wait_until_full();
      consumer.shifts().fill(gradients);
      ptx::pin(gradients.values);
    };
    const auto start_gradients = [&](Accumulator<kQueries>& gradients) {
      start_product_transposed<kElement, true>(gradients, v, consumer.streamed_value());
    };
    const auto differentiate = [&](Accumulator<kQueries>& gradients, Step step) {
      consumer.values.release_and_advance();
      consumer.release_residents_after(step, kConfig.held_value_dim == kConfig.value_dim);
      consumer.shared.exchange.multiply(gradients);
    };
    consumer.walk(consumer.rows, [&](Step& step) {
      relay(consumer, step, dk, shift, start_gradients, differentiate, consumer.heads,
            consumer.shared.head);
    });
    consumer.write(dk, consumer.params.scale, consumer.params.head_gradient);
  }

  static TT_DEVICE void run(const BackwardParams& params) {
    Pipeline::run(params, [](Consumer& consumer) {
      if (consumer.warpgroup() == 0) {
        while (consumer.receive()) value_gradients(consumer);
      } else {
        Handover::open();
        while (consumer.receive()) key_gradients(consumer);
      }
    });
  }
};

}  // namespace truetile::kernels::sm90
