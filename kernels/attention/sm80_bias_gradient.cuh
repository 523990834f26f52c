// The gradient of a bias, from Ampere on: dS, summed over all that read the same element of it.
//
// A CTA recomputes S and dP for the squares of one line (see BiasLines), through every sequence and
// head that shares the bias. Those read the same elements at the same places, so the sum stays in
// registers and has a fixed order. Where places of a square share an element too, a second kernel
// adds them up.
//
// The bottleneck is the latency of the copies, which only other CTAs of the SM hide. Rows arrive 64
// columns at a time, so one kernel serves all dims.
#pragma once

#include "attention/dropout.cuh"
#include "attention/general_mask.cuh"
#include "attention/scores.cuh"
#include "core/sm80_tile.cuh"

namespace truetile::kernels::sm80 {

TT_DEVICE void store_gradient(const BiasGradientParams& params, i64 index, float value) {
  with_element(params.element, [&]<Element kElement>() {
    static_cast<Stored<kElement>*>(params.result)[index] = narrowed<kElement>(value);
  });
}

template <BiasGradientConfig kConfig>
class BiasGradient {
 public:
  static TT_DEVICE void run(const BiasGradientParams& params) {
    const BiasLines& lines = params.lines;
    const u32 matrix = blockIdx.x / lines.count();
    const BiasLines::Line line = lines.line(blockIdx.x % lines.count());
    const Range batches = lines.batches_of(matrix);
    const Range heads = lines.heads_of(matrix);
    Accumulator<kSide> sums = {};
    for (int step = 0; step < line.squares; ++step) {
      for (int batch = batches.begin; batch < batches.end; ++batch) {
        for (int head = heads.begin; head < heads.end; ++head)
          add_square(params, sums, batch, head, line.query + step * line.query_step,
                     line.key + step * line.key_step);
      }
    }
    sums.for_each([&](float sum, int row, int index) {
      const int query = first_row_of_warp() + fragment_row(row);
      const int key = fragment_column() + sums.column_offset(index);
      if (lines.sharing != BiasLines::Sharing::none) {
        params.squares[(i64{blockIdx.x} * kSide + query) * kSide + key] = sum;
      } else if (line.query + query < lines.queries && line.key + key < lines.keys) {
        store_gradient(
            params,
            (i64{matrix} * lines.queries + line.query + query) * lines.keys + line.key + key, sum);
      }
    });
  }

 private:
  static constexpr int kSide = BiasLines::kSide;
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
    const Range seen = band.keys_seen_by_any({query, query + kSide});
    if (key >= seen.end || key + kSide <= seen.begin) return;
    const Cover cover = Runs::of(params.masking.key_runs, batch, head, query).cover_at(key);
    if (cover == Cover::hidden) return;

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
    if (cover == Cover::partial) masked.restrict(visible, key);
    gradients[0].multiply_by(scores[0]);
    visible.keep(gradients[0], 0);
    sums.add_scaled_rows(gradients[0], {1, 1});
  }
};

// One warp for each element of the result.
struct AddBiasSquares {
  static TT_DEVICE void run(const BiasGradientParams& params) {
    using Sharing = BiasLines::Sharing;
    constexpr int kSide = BiasLines::kSide;
    const BiasLines& lines = params.lines;
    const i64 index = (i64{blockIdx.x} * kBiasThreads + threadIdx.x) / kWarpThreads;
    if (index >= lines.matrices() * lines.elements()) return;
    const int element = static_cast<int>(index % lines.elements());
    const float* const squares =
        params.squares + index / lines.elements() * lines.count() * kSide * kSide;
    // `place` counts through the columns of all the lines, or through their rows.
    const auto at = [&](int place, int across, bool counts_rows = false) {
      if (place < 0 || place / kSide >= lines.count()) return 0.F;
      return squares[i64{place / kSide} * kSide * kSide + (counts_rows
                                                               ? place % kSide * kSide + across
                                                               : across * kSide + place % kSide)];
    };
    double sum = 0;
    for (int across = ptx::lane(); across < kSide; across += kWarpThreads) {
      if (lines.sharing == Sharing::all) {
        for (int place = 0; place < lines.keys; ++place) sum += at(place, across);
      } else if (lines.sharing == Sharing::diagonals) {
        sum +=
            at(element + 1 - lines.queries + across + (lines.query_squares() - 1) * kSide, across);
      } else {
        sum += at(element, across, lines.sharing == Sharing::keys);
      }
    }
    const float total = ptx::sum_lanes<kWarpThreads>(static_cast<float>(sum));
    if (ptx::lane() == 0) store_gradient(params, index, total);
  }
};

}  // namespace truetile::kernels::sm80
