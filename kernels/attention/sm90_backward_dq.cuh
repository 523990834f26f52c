// The dQ kernel for Hopper, on sm90_backward_mainloop.cuh. Each consumer keeps 64 rows of Q and dO,
// and for each block of keys computes
//   S = Q K^T    dP = dO V^T    dS = P * (dP + shift)    dQ += dS K
// The exponentials run under the MMA of dP, and the other arithmetic under another consumer's MMAs.
//
// With long rows it follows the dKdV kernel, from which it needs nothing. So it starts without
// waiting, and fills the SMs that the last tiles of that kernel leave idle. With short rows it
// comes first and makes the statistics for both, which hides their loads under its MMAs.
//
// Registers hold dQ (head_dim / 2), S and dP (block_columns), and a quarter of the held columns.
#pragma once

#include "attention/sm90_backward_mainloop.cuh"
#include "attention/statistics.cuh"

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

  // A lane's share of dO . O. It has no branch, so that all loads start before any is used.
  static TT_DEVICE float own_dot(const StatisticSources& sources, const WorkTile& work, int query,
                                 bool exists, int first) {
    const u16* const out = sources.out.of(work.sequence.rows, query, work.head) + first;
    const u16* const dout = sources.dout.of(work.sequence.rows, query, work.head) + first;
    const u8* const residual = sources.residual.of(work.sequence.rows, query, work.head) + first;
    float dot = 0;
#pragma unroll
    for (int column = 0; column < kConfig.value_dim; column += 4 * kVectorElements) {
      const bool present = exists & (first + column < sources.out.columns);
      const Vector rounded = present ? Vector::at(out + column) : Vector{};
      const Vector gradient = present ? Vector::at(dout + column) : Vector{};
      const uint2 bytes = present ? *reinterpret_cast<const uint2*>(residual + column) : uint2{};
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i)
        dot += rounded.unrounded(i, bytes, kElement) * gradient.widened(i, kElement);
    }
    return dot;
  }

  // Of each four lanes, the even ones finish the upper row and the odd ones the lower.
  static TT_DEVICE void make_statistics(const Consumer& consumer,
                                        Statistic (&statistics)[kThreadRows]) {
    const StatisticSources& sources = consumer.params.sources;
    const WorkTile work = *consumer.work;
    const u32 lane = ptx::fresh_lane();
    const auto query_of = [&](int row) { return consumer.warp_row() + fragment_row(row, lane); };
    const auto exists = [&](int row) {
      return static_cast<u32>(query_of(row)) < work.sequence.band.queries;
    };
    const int own = lane % 2;
    const float lse =
        exists(own) ? sources.lse.of(work.sequence.rows, work.head)[query_of(own)] : 0;
    const float dlse = exists(own) && sources.dlse.data != nullptr
                           ? *sources.dlse.of(work.sequence.rows, query_of(own), work.head)
                           : 0;
    float dots[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      dots[row] = own_dot(sources, work, query_of(row), exists(row), lane % 4 * kVectorElements);
    for (float& dot : dots) dot = ptx::sum_lanes<4>(dot);
    const Statistic statistic = statistic_of(lse, dlse, own == 0 ? dots[0] : dots[1]);
    if (exists(own))
      consumer.params.statistics.of(work.sequence.rows, work.head)[query_of(own)] = statistic;
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      statistics[row] = {ptx::from_lane(statistic.log_sum, lane - own + row),
                         ptx::from_lane(statistic.shift, lane - own + row)};
    }
  }

  static TT_DEVICE void work_on_tile(Consumer& consumer) {
    Statistic statistics[kThreadRows];
    if (Mainloop::makes_statistics(consumer.params)) {
      make_statistics(consumer, statistics);
    } else {
      for (int row = 0; row < kThreadRows; ++row) statistics[row] = read_statistic(consumer, row);
    }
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
      consumer.start_from_bias(probs);
      consumer.ping_pong.wait();
      start_mma_transposed<Mainloop::kBiased>(probs, q, consumer.streamed_head());
      consumer.values.wait_until_full();
      start_mma_transposed(gradients, dout, consumer.streamed_value());
      consumer.ping_pong.signal();
      const RowLogSums log_sums(statistics[0].log_sum, statistics[1].log_sum);
      consumer.differentiate(step, probs, gradients, log_sums, mask, [&] {
        wait_mma<0>(gradients);
        consumer.values.release_and_advance();
        consumer.release_residents_after(step);
        consumer.complete(gradients);
        kept.pass_back(gradients, consumer.gain(),
                       [&](int row, int) { return statistics[row].shift; });
      });
      gradients.template round_into<kElement>(ds);
      consumer.ping_pong.wait();
      start_mma_accumulate(dq, ds, consumer.streamed_head());
      consumer.ping_pong.signal();
      consumer.look_ahead();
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
