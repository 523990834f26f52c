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
      const float* values = block.values;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad, values += 4) {
        own(quad) = {values[0], values[1], values[2], values[3]};
      }
      ptx::named_barrier_arrive(kFull, kThreads);
    }

    TT_DEVICE void multiply(Accumulator<kQueries>& block) {
      ptx::named_barrier_sync(kFull, kThreads);
      float* values = block.values;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad, values += 4) {
        const float4 factors = own(quad);
        values[0] *= factors.x;
        values[1] *= factors.y;
        values[2] *= factors.z;
        values[3] *= factors.w;
      }
      open();
    }

   private:
    static constexpr int kEmpty = kFirstSharedBarrier;
    static constexpr int kFull = kFirstSharedBarrier + 1;
    static constexpr int kThreads = 2 * kWarpgroupThreads;
    static constexpr int kQuads = kQueries / 8;

    TT_DEVICE float4& own(int quad) { return quads_[quad][threadIdx.x % kWarpgroupThreads]; }

    float4 quads_[kQuads][kWarpgroupThreads];
  };

  using Pipeline = BackwardPipeline<kConfig, Handover>;
  using Consumer = typename Pipeline::Consumer;
  using Step = typename Pipeline::Step;

  static TT_DEVICE void value_gradients(Consumer& consumer) {
    const ScoreParams& scores = consumer.params.scores;
    const BandMask mask(consumer.band(), consumer.rows, consumer.warp_row());
    const auto k = consumer.resident_head();
    Accumulator<kConfig.value_dim> dv = {};

    const auto absorb = [&](Step step) {
      const ScoreModifier modifier = consumer.modifier(step);
      Accumulator<kQueries> weights;
      Accumulator<kQueries> chain;
      Operand<kQueries> p;
      consumer.heads.wait_until_full();
      start_product_transposed<kElement>(weights, k, consumer.streamed_head());
      finish_product<0>(weights);
      if (kConfig.held_head_dim == kConfig.head_dim ? step.first : step.last) {
        consumer.residents.release_and_advance();
      }
      if constexpr (kConfig.modifies_scores) {
        chain.for_each([](float& value, int, int) { value = 1; });
        modify_scores(weights, chain, modifier, scores, step.column);
      }
      recover_weights(weights, consumer.column_statistics(), scores.to_log2);
      mask.apply(weights, step.column, 0);
      if constexpr (kConfig.modifies_scores) chain.multiply_by(weights);
      consumer.shared.exchange.send(kConfig.modifies_scores ? chain : weights);

      weights.template round_into<kElement>(p);
      consumer.values.wait_until_full();
      start_accumulating<kElement>(dv, p, consumer.streamed_value());
      finish_product<0>(dv, p);
      consumer.heads.release_and_advance();
      consumer.values.release_and_advance();
    };
    consumer.walk(consumer.rows, absorb);
    consumer.write(dv, 1, consumer.params.value_gradient);
  }

  static TT_DEVICE void key_gradients(Consumer& consumer) {
    const auto v = consumer.resident_value();
    Accumulator<kConfig.head_dim> dk = {};

    const auto absorb = [&](Step step) {
      Accumulator<kQueries> gradients;
      Operand<kQueries> ds;
      consumer.values.wait_until_full();
      start_product_transposed<kElement>(gradients, v, consumer.streamed_value());
      consumer.heads.wait_until_full();
      finish_product<0>(gradients);
      consumer.values.release_and_advance();
      if (kConfig.held_value_dim == kConfig.value_dim ? step.first : step.last) {
        consumer.residents.release_and_advance();
      }
      subtract_deltas(gradients, consumer.column_statistics());
      consumer.shared.exchange.multiply(gradients);

      gradients.template round_into<kElement>(ds);
      start_accumulating<kElement>(dk, ds, consumer.streamed_head());
      finish_product<0>(dk, ds);
      consumer.heads.release_and_advance();
    };
    consumer.walk(consumer.rows, absorb);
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
