// dK and dV. Each consumer keeps 64 rows of K and V, and for each block of queries computes
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q
// Working transposed leaves P and dS in the registers from which the tensor cores take them.
// Consumers take turns twice a block.
//
// Registers: dK and dV (head_dim / 2 + value_dim / 2), S and dP (block_columns), the log sums
// (block_columns / 4), and a quarter of the held columns.
#pragma once

#include "sm90/backward/pipeline.cuh"

namespace truetile::kernels::sm90 {

// One consumer's state during a tile.
template <BackwardConfig kConfig, class Pipeline>
class KeyTile {
 public:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kQueries = kConfig.block_columns;

  explicit TT_DEVICE KeyTile(typename Pipeline::Consumer& consumer)
      : consumer_(consumer),
        mask_(consumer.band(), consumer.rows, consumer.warp_row()),
        k_(consumer.resident_head()),
        v_(consumer.resident_value()) {}

  // `share(ds)` runs before the products for dK and dV, and `follow()` starts `kFollowing` more.
  template <int kFollowing>
  TT_DEVICE void absorb(typename Pipeline::Step step, auto share, auto follow) {
    Accumulator<kQueries> weights;
    Accumulator<kQueries> gradients;
    Operand<kQueries> p;
    Operand<kQueries> ds;
    ColumnLogSums<kQueries> log_sums;
    const auto kept = consumer_.draw(step);
    consumer_.heads.wait_until_full();
    consumer_.values.wait_until_full();
    consumer_.before_dp(gradients);
    log_sums.read(consumer_.log_sums());
    if constexpr (!kConfig.dropout) ptx::pin(gradients.values);
    consumer_.turns.take();
    start_product_transposed<kElement>(weights, k_, consumer_.streamed_head());
    start_product_transposed<kElement, !kConfig.dropout>(gradients, v_, consumer_.streamed_value());
    consumer_.turns.pass();
    consumer_.differentiate(step, weights, gradients, log_sums, mask_, [&] {
      finish_product<0>(gradients);
      if (kConfig.pass != Pass::fused) consumer_.release_residents_after(step);
      consumer_.after_dp(gradients, kept);
    });
    gradients.template round_into<kElement>(ds);
    share(ds);
    kept.keep(weights);
    weights.template round_into<kElement>(p);
    consumer_.turns.take();
    start_accumulating<kElement>(dk_, ds, consumer_.streamed_head());
    start_accumulating<kElement>(dv_, p, consumer_.streamed_value());
    follow();
    consumer_.turns.pass();
    finish_product<kFollowing + 1>(dk_, ds);
    consumer_.heads.release_and_advance();
    finish_product<kFollowing>(dv_, p);
    consumer_.values.release_and_advance();
  }

  TT_DEVICE void write() {
    consumer_.write(dk_, consumer_.params.scale, consumer_.params.head_gradient);
    consumer_.write(dv_, consumer_.gain(), consumer_.params.value_gradient);
  }

 private:
  typename Pipeline::Consumer& consumer_;
  BandMask<kConfig.pass == Pass::fused> mask_;
  typename Pipeline::ResidentHead k_;
  typename Pipeline::ResidentValue v_;
  Accumulator<kConfig.head_dim> dk_ = {};
  Accumulator<kConfig.value_dim> dv_ = {};
};

template <BackwardConfig kConfig>
struct KeyPass {
  using Pipeline = BackwardPipeline<kConfig>;

  static TT_DEVICE void run(const BackwardParams& params) {
    Pipeline::run(params, [](auto& consumer) {
      while (consumer.receive()) {
        KeyTile<kConfig, Pipeline> tile(consumer);
        consumer.walk(consumer.rows,
                      [&](auto step) { tile.template absorb<0>(step, [](auto&) {}, [] {}); });
        tile.write();
      }
    });
  }
};

}  // namespace truetile::kernels::sm90
