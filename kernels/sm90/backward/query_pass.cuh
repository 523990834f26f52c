// dQ. Each consumer keeps 64 rows of Q and dO, and for each block of keys computes
//   S = Q K^T    dP = dO V^T    dQ += dS K
// The exponentials run under dP, and the rest of the arithmetic under another consumer's products.
//
// Registers: dQ (head_dim / 2) + S and dP (block_columns), and held columns / 4.
#pragma once

#include "sm90/backward/pipeline.cuh"

namespace truetile::kernels::sm90 {

template <BackwardConfig kConfig>
struct QueryPass {
  using Pipeline = BackwardPipeline<kConfig>;
  using Consumer = typename Pipeline::Consumer;
  static constexpr Element kElement = kConfig.element;
  static constexpr int kKeys = kConfig.block_columns;

  static TT_DEVICE RowStatistics read_statistics(const Consumer& consumer) {
    const Work& work = *consumer.work;
    RowStatistics statistics;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int query = consumer.warp_row() + fragment_row(row);
      if (query >= 0 && query < consumer.band().queries) {
        statistics.rows[row] = consumer.params.statistics.of(work.sequence.rows, work.head)[query];
      }
    }
    __syncwarp();
    return statistics;
  }

  static TT_DEVICE void work_on_tile(Consumer& consumer) {
    const RowStatistics statistics = read_statistics(consumer);
    const BandMask mask(consumer.band(), consumer.rows, consumer.warp_row());
    const auto q = consumer.resident_head();
    const auto dout = consumer.resident_value();
    Accumulator<kConfig.head_dim> dq = {};

    consumer.walk(consumer.rows, [&](auto step) {
      Accumulator<kKeys> weights;
      Accumulator<kKeys> gradients;
      Operand<kKeys> ds;
      consumer.differentiate(q, dout, statistics, mask, step, weights, gradients);
      gradients.template round_into<kElement>(ds);
      start_accumulating<kElement>(dq, ds, consumer.streamed_head());
      finish_product<0>(dq, ds);
      consumer.heads.release_and_advance();
    });
    consumer.write(dq, consumer.params.scale, consumer.params.head_gradient);
  }

  static TT_DEVICE void run(const BackwardParams& params) {
    Pipeline::run(params, [](Consumer& consumer) {
      while (consumer.receive()) work_on_tile(consumer);
    });
  }
};

}  // namespace truetile::kernels::sm90
