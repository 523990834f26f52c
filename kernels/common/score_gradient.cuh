// From a block of scores back to the weights P, and from dP on to dS.
#pragma once

#include "common/scores.cuh"
#include "common/statistics.hpp"
#include "ptx/tma.cuh"

namespace truetile::kernels {

// The statistics of a block whose rows are queries.
struct RowStatistics {
  Statistic rows[kThreadRows] = {};

  TT_DEVICE float log_sum(int row, int /*index*/) const { return rows[row].log_sum; }
  TT_DEVICE float delta(int row, int /*index*/) const { return rows[row].delta; }

  TT_DEVICE bool any_huge() const {
    return ptx::any_lane(fmaxf(fabsf(rows[0].log_sum), fabsf(rows[1].log_sum)) > kHugeLogSum);
  }
};

// The statistics of a block whose columns are queries, in shared memory.
template <int kColumns>
struct alignas(16) ColumnStatistics {
  float log_sums[kColumns];
  float deltas[kColumns];

  // Called by a whole warp, which it keeps converged: lanes that went ahead would spin on a barrier
  // that the others have yet to reach. Columns past the `present` ones get zeros.
  TT_DEVICE void start_copy(const Statistic* source, int present) {
#pragma unroll 1
    for (int first = 0; first < kColumns; first += kWarpThreads) {
      const int index = smaller(first + ptx::fresh_lane(), kColumns - 1);
      const Statistic& statistic = source[smaller(index, present - 1)];
      ptx::copy_float(log_sums[index], &statistic.log_sum, index < present);
      ptx::copy_float(deltas[index], &statistic.delta, index < present);
    }
  }

  TT_DEVICE float log_sum(int /*row*/, int index) const { return element(log_sums, index); }
  TT_DEVICE float delta(int /*row*/, int index) const { return element(deltas, index); }

  TT_DEVICE bool any_huge() const {
    float largest = 0;
#pragma unroll
    for (int first = 0; first < kColumns; first += 2 * kWarpThreads) {
      const float2 pair = pairs(log_sums)[smaller(first / 2 + ptx::lane(), kColumns / 2 - 1)];
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    return ptx::any_lane(largest > kHugeLogSum);
  }

 private:
  static TT_DEVICE const float2* pairs(const float* values) {
    return reinterpret_cast<const float2*>(values);
  }

  static TT_DEVICE float element(const float* values, int index) {
    const float2 pair = pairs(values)[index / 2 * 4 + ptx::lane() % 4];
    return index % 2 == 0 ? pair.x : pair.y;
  }
};

// Applies softcap and ALiBi as the call asks, and multiplies `chain` by their derivative.
template <int kColumns>
TT_DEVICE void modify_scores(Accumulator<kColumns>& scores, Accumulator<kColumns>& chain,
                             const ScoreModifier& modifier, const ScoreParams& params,
                             int first_column) {
  if (params.softcap) {
    modifier.cap(scores);
    scores.for_each([&](float& capped, int row, int index) {
      chain.at(row, index) *= fmaf(-capped, capped, 1);
    });
  }
  if (params.slopes.data != nullptr) modifier.bias(scores, first_column);
}

// Replaces scores by their weights, which the mask has yet to zero.
template <int kColumns, class Statistics>
TT_DEVICE void recover_weights(Accumulator<kColumns>& scores, const Statistics& statistics,
                               float to_log2) {
  const bool huge = statistics.any_huge();
  scores.for_each([&](float& score, int row, int index) {
    score = ptx::exp2(fmaf(score, to_log2, -statistics.log_sum(row, index)));
  });
  if (huge) [[unlikely]] {
    scores.for_each([](float& weight, int, int) { weight = weight > 1 ? 1 : weight; });
  }
}

template <int kColumns, class Statistics>
TT_DEVICE void subtract_deltas(Accumulator<kColumns>& gradients, const Statistics& statistics) {
  gradients.for_each(
      [&](float& value, int row, int index) { value -= statistics.delta(row, index); });
}

}  // namespace truetile::kernels
