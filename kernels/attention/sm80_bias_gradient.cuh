// The gradient of a bias, from Ampere on. A CTA recomputes S and dP for one piece: see
// bias_gradient.cuh.
#pragma once

#include "attention/bias_gradient.cuh"
#include "attention/dropout.cuh"
#include "attention/sm80_square.cuh"

namespace truetile::kernels::sm80 {

template <BiasGradientConfig kConfig>
class BiasGradient {
 public:
  static TT_DEVICE void run(const BiasGradientParams& params) {
    Accumulator<kBiasSide> sums = {};
    params.output.lines.piece(blockIdx.x)
        .for_each([&](int batch, int head, int query, int key, bool) {
          if (Square square = {batch, head, query}; square.find(params, key))
            add(params, square, sums);
        });
    store_piece(params.output, blockIdx.x, sums, Square::first_row_of_warp());
  }

 private:
  using Square = ScoreSquare<kConfig.element>;

  static TT_DEVICE void add(const BiasGradientParams& params, const Square& square,
                            Accumulator<kBiasSide>& sums) {
    auto probs = square.product(params, params.queries.head, params.keys.head);
    auto gradients = square.product(params, params.queries.value, params.keys.value);

    const int row = square.warp_row();
    const auto statistic = [&](int own) {
      return params.statistics.of(
          {square.batch}, square.head)[min(row + fragment_row(own), params.band.queries - 1)];
    };
    const Statistic statistics[] = {statistic(0), statistic(1)};
    DropoutIf<kConfig.dropout>(params.dropout, square.batch, square.head, row)
        .template draw<kBiasSide>(square.block.column)
        .pass_back(gradients, params.dropout.gain,
                   [&](int own, int) { return statistics[own].shift; });

    const auto visible = square.to_logits(params, probs);
    recompute_probs(probs, RowLogSums(statistics[0].log_sum, statistics[1].log_sum),
                    params.scores.to_log2, 0);
    gradients.multiply_by(probs);
    visible.keep(gradients, 0);
    sums.add_scaled_rows(gradients, {1, 1});
  }
};

}  // namespace truetile::kernels::sm80
