// Online softmax over the rows of a sequence of score blocks.
#pragma once

#include "core/long_sum.cuh"

namespace truetile::kernels {

// What turns accumulated rows into results.
struct RowTotals {
  float normalizer[kThreadRows];
  float lse[kThreadRows];
  Denominator denominator[kThreadRows];  // without a sink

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

// The softmax's own Carry, for a P that is rounded to `kElement`.
template <Element kElement>
struct SoftmaxCarry {
  // Each part starts this far below the row's maximum, in base 2. Beside one heavy key, float16
  // would otherwise round to 0 the P of many keys that together matter.
  static constexpr float kDrop = kElement == Element::float16 ? 16 : 0;

  float4 sums;     // of the two rows, and the maxima to which those are relative
  float4 highest;  // the two rows' real maxima
};

class OnlineSoftmax {
 public:
  // A product of scales that underflows to 0 would make NaN of a masked score.
  explicit TT_DEVICE OnlineSoftmax(float to_log2)
      : to_log2_(to_log2 < kLeastNormal ? kLeastNormal : to_log2) {}

  // Replaces S by P = exp2(S - max). The running maximum stays behind unless an element of P would
  // exceed both 1 and the thread's sum so far. Most blocks then need no exchange between lanes and
  // no rescaling, which gains 3 to 9% on an H100 up to dim 192/128. An element that dominates its
  // row is still exactly 1, and loses nothing when it is rounded.
  template <bool kFirstBlock = false, int kKeys, Element kElement>
  TT_DEVICE void absorb(Accumulator<kKeys>& scores, const SoftmaxCarry<kElement>& carry) {
    float shift[kThreadRows];
    bool moves = false;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      shift[row] = max_[row] * to_log2_;
      const float headroom = ptx::log2(fminf(fmaxf(sum_[row], 1), kLargestProb));
      moves |= fmaf(own_ceiling(scores, row), to_log2_, -shift[row]) > headroom;
      moves |= fabsf(shift[row]) > kLargestFusedShift;
    }
    moved_ = kFirstBlock || ptx::any_lane(moves);
    if (moved_) [[unlikely]] {
      float least[] = {max_[0], max_[1]};
      if (!kFirstBlock && carry.kDrop > 0 && ptx::any_lane(max_[0] == -ptx::infinity()))
          [[unlikely]]
        start_part(carry, least);
      move_max(scores, least, shift);
    }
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

  // Moves the sums to the carry, or back after the `last` part. Returns the factors that the
  // output's carry needs.
  template <Element kElement>
  TT_DEVICE float2 end_part(SoftmaxCarry<kElement>& carry, bool first, bool last) {
    const float4 earlier = first ? float4{0, 0, max_[0], max_[1]} : ptx::load_local(carry.sums);
    const float2 factors = {ptx::exp2((earlier.z - max_[0]) * to_log2_),
                            ptx::exp2((earlier.w - max_[1]) * to_log2_)};
    float carried[] = {earlier.x * factors.x, earlier.y * factors.y};
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      carry_over(carried[row], sum_[row]);
      if (last) sum_[row] = carried[row];
    }
    ptx::store_local(carry.sums, {carried[0], carried[1], max_[0], max_[1]});
    if (carry.kDrop > 0 && !last) {
      const float4 highest = first ? float4{max_[0], max_[1]} : ptx::load_local(carry.highest);
      ptx::store_local(carry.highest, {fmaxf(highest.x, max_[0]), fmaxf(highest.y, max_[1])});
      max_[0] = -ptx::infinity();  // which makes the next absorb() move it, and start a part
    }
    return factors;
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
      totals.denominator[row] = {sum == 0 ? -ptx::infinity() : max_[row] * to_log2_, sum};
    }
    return totals;
  }

 private:
  static constexpr float kLeastNormal = 0x1p-126F;

  static constexpr float kLargestProb = 256;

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
      chain = ::max(chain, __float_as_int(scores.at(row, index)));
    }
    return __int_as_float(::max(chains[0], chains[1]));
  }

  // Finds the `least` that the next maximum may be.
  TT_DEVICE void start_part(const auto& carry, float (&least)[kThreadRows]) {
    const float4 highest = ptx::load_local(carry.highest);
    const float drop = carry.kDrop * ptx::reciprocal(to_log2_);
    max_[0] = ptx::load_local(carry.sums).z;
    least[0] = fmaxf(highest.x - drop, kNoMaximum);
    least[1] = fmaxf(highest.y - drop, kNoMaximum);
  }

  template <int kKeys>
  TT_DEVICE void move_max(Accumulator<kKeys>& scores, const float (&least)[kThreadRows],
                          float (&shift)[kThreadRows]) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float previous = max_[row];
      max_[row] = ptx::max_lanes<4>(own_max(scores, row, least[row]));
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
