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

  // Replaces scores by weights relative to the running maximum. That stays behind unless a weight
  // would exceed both 1 and the thread's sum, so most blocks need no exchange between lanes and no
  // rescaling. A weight that dominates is still 1, and loses nothing when it is rounded.
  template <bool kFirstBlock = false, int kKeys>
  TT_DEVICE void absorb(Accumulator<kKeys>& scores) {
    float shift[kThreadRows];
    bool moves = false;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      shift[row] = max_[row] * to_log2_;
      const float headroom = ptx::log2(fminf(fmaxf(sum_[row], 1), kLargestWeight));
      moves |= fmaf(own_ceiling(scores, row), to_log2_, -shift[row]) > headroom;
      moves |= fabsf(shift[row]) > kLargestFusedShift;
    }
    moved_ = kFirstBlock || ptx::any_lane(moves);
    if (moved_) [[unlikely]]
      move_max(scores, shift);
    scores.for_each([&](float& score, int row, int) {
      score = ptx::exp2(fmaf(score, to_log2_, -shift[row]));
      sum_[row] += score;
    });
  }

  // Brings what was accumulated before the last absorb() to the new maximum.
  template <int kColumns>
  TT_DEVICE void rescale(Accumulator<kColumns>& output) const {
    if (moved_) [[unlikely]]
      output.scale_rows(correction_);
  }

  // The factors of rescale(), for an output that another warp holds.
  TT_DEVICE float2 corrections() const {
    return moved_ ? float2{correction_[0], correction_[1]} : float2{1, 1};
  }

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

  static constexpr float kLargestWeight = 256;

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

  // The larger of 0 and the thread's scores. Positive floats compare as integers do, of which one
  // instruction takes three.
  template <int kKeys>
  static TT_DEVICE float own_ceiling(Accumulator<kKeys>& scores, int row) {
    int chains[2] = {};
#pragma unroll
    for (int index = 0; index < Accumulator<kKeys>::kPerRow; ++index) {
      int& chain = chains[index / 2 % 2];
      chain = max(chain, __float_as_int(scores.at(row, index)));
    }
    return __int_as_float(max(chains[0], chains[1]));
  }

  template <int kKeys>
  TT_DEVICE void move_max(Accumulator<kKeys>& scores, float (&shift)[kThreadRows]) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float previous = max_[row];
      max_[row] = ptx::max_lanes<4>(own_max(scores, row, previous));
      correction_[row] = ptx::exp2((previous - max_[row]) * to_log2_);
      sum_[row] *= correction_[row];
      shift[row] = max_[row] * to_log2_;
    }
    if (ptx::any_lane(fmaxf(fabsf(shift[0]), fabsf(shift[1])) > kLargestFusedShift)) [[unlikely]] {
      scores.for_each([&](float& score, int row, int) { score -= max_[row]; });
      shift[0] = shift[1] = 0;
    }
  }

  float to_log2_;
  float max_[kThreadRows] = {kNoMaximum, kNoMaximum};
  float sum_[kThreadRows] = {};  // this thread's share; lanes are added up once, in finish()
  float correction_[kThreadRows];
  bool moved_;
};

}  // namespace truetile::kernels
