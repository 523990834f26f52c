// The dKdV kernel for Hopper, on sm90_backward_mainloop.cuh. Each consumer keeps 64 rows of K and
// V, and for each block of queries computes
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q
// Working transposed leaves P and dS in the registers from which the tensor cores take them. The
// consumers ping-pong twice a block, once for each pair of GEMMs.
//
// With fewer than two waves of key tiles, the query heads of a KV head are split among CTAs
// (HeadSplit), since MQA would otherwise leave most of the GPU idle. Each part is written as two
// 16-bit terms, so that their sum, in a fixed order, is rounded only once.
//
// Registers hold dK and dV (head_dim / 2 + value_dim / 2), S and dP (block_columns), a quarter of
// the held columns, and the log sums (block_columns / 4) unless the tensor cores add those.
#pragma once

#include "attention/sm90_backward_mainloop.cuh"

namespace truetile::kernels::sm90 {

// The places in a block at which the fused kernel adds its work on dQ.
struct NoQueryGradient {
  static constexpr int kMmas = 0;

  TT_DEVICE void before_scores() {}
  TT_DEVICE void reserve() {}
  TT_DEVICE void share(const auto& /*ds*/) {}
  TT_DEVICE void start() {}
  TT_DEVICE void finish() {}
};

// One consumer's state during a tile.
template <BackwardConfig kConfig, class Mainloop>
class KeyTile {
 public:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kQueries = kConfig.block_columns;
  static constexpr int kHeldLogSums =
      kConfig.pass == Pass::fused && kConfig.dropout && kConfig.head_dim > 64 ? 8 : kQueries / 4;

  struct Carries {
    Carry<kConfig.head_dim / 2> dk;
    Carry<kConfig.value_dim / 2> dv;
  };

  TT_DEVICE KeyTile(typename Mainloop::Consumer& consumer, Carries& carries)
      : consumer_(consumer),
        carries_(carries),
        mask_(consumer.band(), consumer.rows, consumer.warp_row()),
        k_(consumer.resident_head()),
        v_(consumer.resident_value()) {}

  template <class QueryGradient = NoQueryGradient>
  TT_DEVICE void absorb(typename Mainloop::Step step, QueryGradient dq = {}) {
    Accumulator<kQueries> probs;
    Accumulator<kQueries> gradients;
    Operand<kQueries> p;
    Operand<kQueries> ds;
    consumer_.count_block([&](bool first) {
      carries_.dk.take(dk_.values, first);
      carries_.dv.take(dv_.values, first);
    });
    const auto kept = consumer_.draw(step);
    consumer_.heads.wait_until_full();
    consumer_.values.wait_until_full();
    dq.before_scores();
    consumer_.start_from_bias(probs);
    const auto log_sums = start_scores(probs, gradients);
    consumer_.differentiate(step, probs, gradients, log_sums, mask_, [&] {
      dq.reserve();
      wait_mma<0>(gradients);
      if (kConfig.pass != Pass::fused) consumer_.release_residents_after(step);
      if constexpr (kConfig.dropout) consumer_.after_dp(gradients, kept);
    });
    gradients.template round_into<kElement>(ds);
    dq.share(ds);
    kept.keep(probs);
    probs.template round_into<kElement>(p);
    consumer_.ping_pong.wait();
    if constexpr (QueryGradient::kMmas == 0) {
      start_mma_accumulate(dk_, ds, consumer_.streamed_head());
      start_mma_accumulate(dv_, p, consumer_.streamed_value());
      consumer_.ping_pong.signal();
      consumer_.look_ahead();
      wait_mma<1>(dk_, ds);
      consumer_.heads.release_and_advance();
      wait_mma<0>(dv_, p);
      consumer_.values.release_and_advance();
    } else {
      // dV leads, since ptxas rounds P no sooner than it must, and dQ needs the registers.
      start_mma_accumulate(dv_, p, consumer_.streamed_value());
      dq.start();
      start_mma_accumulate(dk_, ds, consumer_.streamed_head());
      consumer_.ping_pong.signal();
      wait_mma<2>(dv_, p);
      consumer_.values.release_and_advance();
      dq.finish();
      consumer_.look_ahead();
      wait_mma<0>(dk_, ds);
      consumer_.heads.release_and_advance();
    }
  }

  TT_DEVICE void write() {
    consumer_.write(dk_, carries_.dk, consumer_.params.scale, consumer_.params.head_gradient);
    consumer_.write(dv_, carries_.dv, consumer_.gain(), consumer_.params.value_gradient);
  }

 private:
  // Starts S and dP in one turn, and returns the log sums that S has yet to get.
  TT_DEVICE auto start_scores(Accumulator<kQueries>& scores, Accumulator<kQueries>& gradients) {
    if constexpr (kConfig.adds_statistics()) {
      const AddedLogSums log_sums = {consumer_.shared.has_huge_log_sums[consumer_.heads.stage()]};
      typename ColumnTerms<kQueries>::Halves halves;
      consumer_.ping_pong.wait();
      ptx::pin(halves.pairs);
      start_mma_transposed<Mainloop::kBiased>(scores, k_, consumer_.streamed_head(), [&] {
        consumer_.log_sums().start_adding_to(scores, halves);
      });
      start_mma_transposed(gradients, v_, consumer_.streamed_value(),
                           [&] { consumer_.shifts().start_adding_to(gradients, halves); });
      consumer_.ping_pong.signal();
      return log_sums;
    } else {
      ColumnLogSums<kQueries, kHeldLogSums> log_sums;
      consumer_.before_dp(gradients);
      log_sums.read(consumer_.log_sums());
      if constexpr (!kConfig.dropout) ptx::pin(gradients.values);
      consumer_.ping_pong.wait();
      start_mma_transposed<Mainloop::kBiased>(scores, k_, consumer_.streamed_head());
      start_mma_transposed<!kConfig.dropout>(gradients, v_, consumer_.streamed_value());
      consumer_.ping_pong.signal();
      return log_sums;
    }
  }

  typename Mainloop::Consumer& consumer_;
  Carries& carries_;
  BandMask<kConfig.pass == Pass::fused> mask_;
  typename Mainloop::ResidentHead k_;
  typename Mainloop::ResidentValue v_;
  Accumulator<kConfig.head_dim> dk_ = {};
  Accumulator<kConfig.value_dim> dv_ = {};
};

template <BackwardConfig kConfig>
struct BackwardDkdv {
  using Mainloop = BackwardMainloop<kConfig>;

  static TT_DEVICE void run(const BackwardParams& params) {
    Mainloop::run(params, [](auto& consumer) {
      while (consumer.receive()) {
        typename KeyTile<kConfig, Mainloop>::Carries carries;
        KeyTile<kConfig, Mainloop> tile(consumer, carries);
        consumer.walk(consumer.rows, [&](auto step) { tile.absorb(step); });
        tile.write();
      }
    });
  }
};

}  // namespace truetile::kernels::sm90
