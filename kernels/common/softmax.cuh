// Online softmax over the rows of a sequence of score blocks.
#pragma once

#include "common/fragment.cuh"

namespace truetile::kernels {

// What turns accumulated rows into results.
struct RowTotals {
  float normalizer[kThreadRows];
  float lse[kThreadRows];
  Weight weight[kThreadRows];  // without a sink

  TT_DEVICE void amplify(float gain) {
    for (float& factor : normalizer) factor *= gain;
  }

  // A sink is one more logit in the denominator, with no value.
  TT_DEVICE void add_sink(int row, float sink) {
    if (sink == -ptx::infinity()) return;
    const float lighter = ptx::exp2(-fabsf(lse[row] - sink) * kLog2E);
    normalizer[row] *= (lse[row] >= sink ? 1 : lighter) * ptx::reciprocal(1 + lighter);
    lse[row] = fmaxf(lse[row], sink) + ptx::log2(1 + lighter) * kLn2;
  }
};

class OnlineSoftmax {
 public:
  // A product of scales that underflows to 0 would make NaN of a masked score.
  explicit TT_DEVICE OnlineSoftmax(float to_log2)
      : to_log2_(to_log2 < kLeastNormal ? kLeastNormal : to_log2) {}

  // Replaces scores by weights relative to the new running maximum.
  template <int kKeys>
  TT_DEVICE void absorb(Accumulator<kKeys>& scores) {
    float shift[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      move_max(row, own_max(scores, row, max_[row]));
      shift[row] = max_[row] * to_log2_;
    }
    if (ptx::any_lane(fmaxf(fabsf(shift[0]), fabsf(shift[1])) > kLargestFusedShift)) [[unlikely]] {
      scores.for_each([&](float& score, int row, int) { score -= max_[row]; });
      shift[0] = shift[1] = 0;
    }
    scores.for_each([&](float& score, int row, int index) {
      score = ptx::exp2(fmaf(score, to_log2_, -shift[row]));
      sum_[row] = index == 0 ? fmaf(sum_[row], correction_[row], score) : sum_[row] + score;
    });
  }

  // The same, for blocks so narrow that the exchange between lanes would weigh. The maximum stays
  // behind unless a weight would exceed both 1 and the thread's sum. So one that dominates is still
  // exactly 1, and loses nothing when it is rounded.
  template <int kKeys>
  TT_DEVICE void absorb_lazily(Accumulator<kKeys>& scores) {
    constexpr float kLargestWeight = 256;
    float own[kThreadRows];
    bool moves = false;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      own[row] = own_max(scores, row, max_[row]);
      const float headroom = ptx::log2(fminf(fmaxf(sum_[row], 1), kLargestWeight));
      moves |= (own[row] - max_[row]) * to_log2_ > headroom;
      correction_[row] = 1;
    }
    if (ptx::any_lane(moves)) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        move_max(row, own[row]);
        sum_[row] *= correction_[row];
      }
    }
    scores.for_each([&](float& score, int row, int) {
      score = ptx::exp2((score - max_[row]) * to_log2_);
      sum_[row] += score;
    });
  }

  // Brings what was accumulated before the last absorb() to the new maximum.
  // `kLazy` spends a branch to skip the multiplications when no maximum in the warp has moved.
  template <bool kLazy, int kColumns>
  TT_DEVICE void rescale(Accumulator<kColumns>& output) const {
    if (kLazy && !ptx::any_lane(correction_[0] != 1 || correction_[1] != 1)) return;
    output.scale_rows(correction_);
  }

  // The factors of rescale(), for an output that another warp holds.
  TT_DEVICE float2 corrections() const { return {correction_[0], correction_[1]}; }

  // A row that saw no key gets normalizer 0 and LSE -inf.
  TT_DEVICE RowTotals finish() const {
    RowTotals totals;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      float sum = sum_[row];
      sum = ptx::sum_lanes<4>(sum);
      totals.normalizer[row] = sum == 0 ? 0 : ptx::reciprocal(sum);
      totals.lse[row] = fmaf(max_[row], to_log2_ * kLn2, ptx::log2(sum) * kLn2);
      totals.weight[row] = {sum == 0 ? -ptx::infinity() : max_[row] * to_log2_, sum};
    }
    return totals;
  }

 private:
  static constexpr float kLeastNormal = 0x1p-126F;

  // Finite, so that a row with every score masked needs no special case.
  static constexpr float kNoMaximum = -3.402823466e38F;

  // The fused multiply-add leaves the rounding error of `shift` in the exponent, where that of a
  // huge logit would overflow. Past this size the maximum is subtracted first, which is exact.
  static constexpr float kLargestFusedShift = 2048;

  template <int kKeys>
  static TT_DEVICE float own_max(Accumulator<kKeys>& scores, int row, float previous) {
    float chains[2] = {previous, scores.at(row, 0)};
#pragma unroll
    for (int index = 1; index < Accumulator<kKeys>::kPerRow; ++index) {
      chains[index % 2] = fmaxf(chains[index % 2], scores.at(row, index));
    }
    return fmaxf(chains[0], chains[1]);
  }

  TT_DEVICE void move_max(int row, float own) {
    const float previous = max_[row];
    max_[row] = ptx::max_lanes<4>(own);
    correction_[row] = ptx::exp2((previous - max_[row]) * to_log2_);
  }

  float to_log2_;
  float max_[kThreadRows] = {kNoMaximum, kNoMaximum};
  float sum_[kThreadRows] = {};  // this thread's share; lanes are added up once, in finish()
  float correction_[kThreadRows];
};

}  // namespace truetile::kernels
