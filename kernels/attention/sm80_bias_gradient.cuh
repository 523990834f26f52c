// The gradient of a bias, from Ampere on.
//
// A CTA recomputes S and dP for one piece: see bias_gradient.cuh.
//
// The bottleneck is the latency of the copies, which only other CTAs of the SM hide. Rows arrive 64
// columns at a time, so one kernel serves all dims.
#pragma once

#include "attention/bias_gradient.cuh"
#include "attention/dropout.cuh"
#include "attention/general_mask.cuh"
#include "attention/scores.cuh"
#include "core/sm80_tile.cuh"

namespace truetile::kernels::sm80 {

template <BiasGradientConfig kConfig>
class BiasGradient {
 public:
  static TT_DEVICE void run(const BiasGradientParams& params) {
    Accumulator<kSide> sums = {};
    params.output.lines.piece(blockIdx.x)
        .for_each([&](int batch, int head, int query, int key, bool) {
          add_square(params, sums, batch, head, query, key);
        });
    store_piece(params.output, blockIdx.x, sums, first_row_of_warp());
  }

 private:
  static constexpr int kSide = kBiasSide;
  using Copy = TileCopy<kBiasThreads>;

  struct Shared {
    SmemTile<kConfig.element, kSide, kSide> rows;
    SmemTile<kConfig.element, kSide, kSide> columns;
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes());

  static TT_DEVICE int first_row_of_warp() { return threadIdx.x / kWarpThreads * kWarpRows; }

  static TT_DEVICE void add_square(const BiasGradientParams& params, Accumulator<kSide>& sums,
                                   int batch, int head, int query, int key) {
    const Band& band = params.band;
    MaskBlock block;
    if (!find_square(params, batch, head, query, key, block)) return;

    Shared& shared = shared_memory<Shared>();
    const auto product = [&](auto& result, const StridedRows& left, const StridedRows& right) {
      for (int first = 0; first < left.columns; first += kSide) {
        const auto part = [&](const StridedRows& tensor, int own_head) {
          return HeadRows{tensor.at(batch, 0, own_head) + first, tensor.row_stride,
                          tensor.columns - first};
        };
        __syncthreads();
        Copy::start(shared.rows, part(left, head), query, band.queries);
        Copy::start(shared.columns, part(right, head / params.heads_per_kv_head), key, band.keys);
        ptx::wait_for_copies();
        __syncthreads();
        multiply_transposed(result, shared.rows, first_row_of_warp(), shared.columns);
      }
    };
    Accumulator<kSide> scores[1] = {};
    Accumulator<kSide> gradients[1] = {};
    product(scores, params.queries.head, params.keys.head);
    product(gradients, params.queries.value, params.keys.value);

    const int row = query + first_row_of_warp();
    const auto statistic = [&](int own) {
      return params.statistics.of({batch}, head)[min(row + fragment_row(own), band.queries - 1)];
    };
    const Statistic statistics[] = {statistic(0), statistic(1)};
    DropoutIf<kConfig.dropout>(params.dropout, batch, head, row)
        .template draw<kSide>(key)
        .pass_back(gradients[0], params.dropout.gain,
                   [&](int own, int) { return statistics[own].shift; });

    ScoreModifier modifier(params.scores, band.position(row));
    modifier.read_slope(batch, head);
    if (params.scores.softcap) modifier.cap(scores[0]);
    modifier.bias(scores[0], key);
    const MaskedScores<false> masked(params.masking, band, batch, head, row);
    masked.add_biases(scores[0], key);
    recompute_probs(scores[0], RowLogSums(statistics[0].log_sum, statistics[1].log_sum),
                    params.scores.to_log2, 0);
    auto visible = BandMask<true>(band, {row, row + kWarpRows}, row).visible_in<kSide>(key);
    masked.restrict(visible, block);
    gradients[0].multiply_by(scores[0]);
    visible.keep(gradients[0], 0);
    sums.add_scaled_rows(gradients[0], {1, 1});
  }
};

}  // namespace truetile::kernels::sm80
