// Online softmax where a thread has a row of its own, as it does in tensor memory. The reference
// moves as rarely as in softmax.cuh, so the same thread rescales O, and no warps are set aside for
// that. The output is normalised by the sum of P as it was rounded.
#pragma once

#include "attention/softmax.cuh"
#include "core/sm100_tile.cuh"

namespace truetile::kernels::sm100 {

// 2^x on the arithmetic units, within 3e-6. It is 0 up to -127, and for NaN.
TT_DEVICE ptx::Pair exp2_by_polynomial(ptx::Pair x) {
  constexpr float kRounder = 0x1.8p23F;  // which leaves the whole part in the low bits
  x = {fmaxf(x.halves().x, -127), fmaxf(x.halves().y, -127)};
  const ptx::Pair whole = ptx::add_rounding_down(x, kRounder);
  const ptx::Pair fraction = x - (whole - kRounder);
  ptx::Pair power = ptx::fma(fraction, 0.0134266065F, 0.0522425994F);
  power = ptx::fma(fraction, power, 0.241280153F);
  power = ptx::fma(fraction, power, 0.693044841F);
  power = ptx::fma(fraction, power, 1);
  const auto shifted = [](float value, float by) {
    return __uint_as_float(__float_as_uint(value) + (__float_as_uint(by) << 23));
  };
  return {shifted(power.halves().x, whole.halves().x), shifted(power.halves().y, whole.halves().y)};
}

TT_DEVICE ptx::Pair exp2(ptx::Pair x) { return {ptx::exp2(x.halves().x), ptx::exp2(x.halves().y)}; }

// NaN if any score is.
template <int kSpans>
TT_DEVICE float max_of(const Span (&scores)[kSpans]) {
  float chains[2] = {scores[0].values[0], scores[0].values[1]};
#pragma unroll
  for (int i = 1; i < kSpans * Span::kColumns / 2; ++i) {
    const float* const pair = scores[2 * i / Span::kColumns].values + 2 * i % Span::kColumns;
    chains[i % 2] = ptx::max_or_nan(chains[i % 2], pair[0], pair[1]);
  }
  return ptx::max_or_nan(chains[0], chains[1], chains[1]);
}

// Hides the scores of keys outside a range. The block starts at `first_key`.
template <int kSpans>
TT_DEVICE void mask(Span (&scores)[kSpans], int first_key, Range seen) {
#pragma unroll
  for (int i = 0; i < kSpans; ++i, first_key += Span::kColumns)
    scores[i].keep({seen.begin - first_key, seen.end - first_key}, -ptx::infinity());
}

// For an output of `kColumns` in the thread's lane.
template <Element kElement, int kColumns>
class RowSoftmax {
 public:
  // It lives in local memory: see Carry.
  struct Carried {
    float4 sums;  // the two, the reference to which they are relative, and the highest so far
    RowCarry<kColumns> output;
  };

  TT_DEVICE RowSoftmax(float to_log2, RowSums<kColumns> output)
      : window_(to_log2), output_(output) {}

  // Readies a block whose row has the maximum `top`. If the output is to be rescaled,
  // `can_rescale()` waits until no MMA adds to it, or says that none has yet.
  template <int kSpans>
  TT_DEVICE void follow(Span (&scores)[kSpans], float top, auto can_rescale) {
    const bool moves = (top - reference_) * window_.to_log2 > window_.kCeiling - window_.kFloor;
    if (ptx::any_lane(moves)) [[unlikely]]
      move_to(moves ? top : reference_, can_rescale());
    if (!(top < ptx::infinity())) sum_ = rounded_sum_ = ptx::nan();  // which the polynomial loses
    shift_ = window_.shift_of(reference_);
    const bool huge = fabsf(shift_) > kLargestFusedShift;
    if (ptx::any_lane(huge)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kSpans * Span::kColumns; ++i)
        scores[i / Span::kColumns].values[i % Span::kColumns] -= huge ? reference_ : 0;
      if (huge) shift_ = -window_.kFloor;
    }
  }

  // Turns scores into P. With `kSharesWork`, a quarter of them avoid the special function unit.
  template <bool kSharesWork = false>
  TT_DEVICE Span::Packed exponentiate(const Span& scores) {
    Span::Packed probs;
    ptx::Pair sums = 0;
#pragma unroll
    for (int i = 0; i < Span::kColumns / 2; ++i) {
      const ptx::Pair power = ptx::fma(scores.pair(i), window_.to_log2, -shift_);
      const ptx::Pair prob = kSharesWork && i % 4 == 3 ? exp2_by_polynomial(power) : exp2(power);
      sums = i == 0 ? prob : sums + prob;
      probs.pairs[i] = ptx::pack<kElement>(prob);
    }
    sum_ += sums.halves().x + sums.halves().y;
    return probs;
  }

  // Best called once the MMA has been given P.
  template <int kSpans>
  TT_DEVICE void count_rounded(const Span::Packed (&probs)[kSpans]) {
    float chains[4] = {};
#pragma unroll
    for (int i = 0; i < kSpans * Span::kColumns; ++i) {
      const u32 pair = probs[i / Span::kColumns].pairs[i % Span::kColumns / 2];
      chains[i % 4] = ptx::add_widened<kElement>(pair >> i % 2 * 16, chains[i % 4]);
    }
    rounded_sum_ += (chains[0] + chains[1]) + (chains[2] + chains[3]);
  }

  // Moves the sums and the output to the carry, or back after the `last` part.
  TT_DEVICE void end_part(Carried& carry, bool first, bool last) {
    float4 earlier = first ? float4{0, 0, reference_, reference_} : ptx::load_local(carry.sums);
    const float factor = ptx::exp2((earlier.z - reference_) * window_.to_log2);
    earlier = {earlier.x * factor, earlier.y * factor, reference_, fmaxf(earlier.w, reference_)};
    carry_over(earlier.x, sum_);
    carry_over(earlier.y, rounded_sum_);
    ptx::store_local(carry.sums, earlier);
    output_.end_part(carry.output, first, last, factor);
    constexpr float kDrop = SoftmaxCarry<kElement>::kDrop;
    if (last) {
      sum_ = earlier.x;
      rounded_sum_ = earlier.y;
    } else if (kDrop > 0) {
      move_to(fmaxf(earlier.w - kDrop * ptx::reciprocal(window_.to_log2), kNoMaximum), true);
    }
  }

  // `whole(sum)` adds what other threads have summed of the row.
  TT_DEVICE Totals<1> finish(auto whole) const {
    Totals<1> totals;
    const float sum = whole(sum_);
    window_.finish(totals, 0, reference_, sum, whole(rounded_sum_));
    return totals;
  }

 private:
  TT_DEVICE void move_to(float reference, bool has_output) {
    const float factor = ptx::exp2((reference_ - reference) * window_.to_log2);
    reference_ = reference;
    sum_ *= factor;
    rounded_sum_ *= factor;
    if (has_output) output_.scale(factor);
  }

  SoftmaxWindow<kElement> window_;
  RowSums<kColumns> output_;
  float reference_ = kNoMaximum;
  float shift_;
  float sum_ = 0;
  float rounded_sum_ = 0;
};

}  // namespace truetile::kernels::sm100
