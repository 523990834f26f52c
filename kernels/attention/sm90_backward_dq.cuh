// The dQ kernel for Hopper, on sm90_backward_mainloop.cuh. Each consumer keeps 64 rows of Q and dO,
// and for each block of keys computes
//   S = Q K^T    dP = dO V^T    dS = P * (dP + shift)    dQ += dS K
// The exponentials run under the MMA of dP, and the other arithmetic under another consumer's MMAs.
// The kernel needs nothing from the dKdV kernel before it, so it starts without waiting, and fills
// the SMs that the last tiles of that kernel leave idle.
//
// Registers hold dQ (head_dim / 2), S and dP (block_columns), and a quarter of the held columns.
#pragma once

#include "attention/sm90_backward_mainloop.cuh"

namespace truetile::kernels::sm90 {

template <BackwardConfig kConfig>
struct BackwardDq {
  using Mainloop = BackwardMainloop<kConfig>;
  using Consumer = typename Mainloop::Consumer;
  static constexpr Element kElement = kConfig.element;
  static constexpr int kKeys = kConfig.block_columns;

  static TT_DEVICE Statistic read_statistic(const Consumer& consumer, int row) {
    const int query = consumer.warp_row() + fragment_row(row);
    Statistic statistic = {};
    if (query >= 0 && query < consumer.band().queries) {
      statistic =
          consumer.params.statistics.of(consumer.work->sequence.rows, consumer.work->head)[query];
    }
    __syncwarp();
    return statistic;
  }

  static TT_DEVICE void work_on_tile(Consumer& consumer) {
    const Statistic statistics[] = {read_statistic(consumer, 0), read_statistic(consumer, 1)};
    const BandMask mask(consumer.band(), consumer.rows, consumer.warp_row());
    const auto q = consumer.resident_head();
    const auto dout = consumer.resident_value();
    Accumulator<kConfig.head_dim> dq = {};
    Carry<kConfig.head_dim / 2> carry;

    consumer.walk(consumer.rows, [&](auto step) {
      Accumulator<kKeys> probs;
      Accumulator<kKeys> gradients;
      Operand<kKeys> ds;
      consumer.count_block([&](bool first) { carry.take(dq.values, first); });
      const auto kept = consumer.draw(step);
      consumer.heads.wait_until_full();
      consumer.ping_pong.wait();
      start_mma_transposed(probs, q, consumer.streamed_head());
      consumer.values.wait_until_full();
      start_mma_transposed(gradients, dout, consumer.streamed_value());
      consumer.ping_pong.signal();
      const RowLogSums log_sums(statistics[0].log_sum, statistics[1].log_sum);
      consumer.differentiate(step, probs, gradients, log_sums, mask, [&] {
        wait_mma<0>(gradients);
        consumer.values.release_and_advance();
        consumer.release_residents_after(step);
        kept.pass_back(gradients, consumer.gain(),
                       [&](int row, int) { return statistics[row].shift; });
      });
      gradients.template round_into<kElement>(ds);
      consumer.ping_pong.wait();
      start_mma_accumulate(dq, ds, consumer.streamed_head());
      consumer.ping_pong.signal();
      wait_mma<0>(dq, ds);
      consumer.heads.release_and_advance();
    });
    consumer.write(dq, carry, consumer.params.scale, consumer.params.head_gradient);
  }

  static TT_DEVICE void run(const BackwardParams& params) {
    Mainloop::run(params, [](Consumer& consumer) {
      while (consumer.receive()) work_on_tile(consumer);
    });
  }
};

}  // namespace truetile::kernels::sm90
