// Online softmax over the rows of a sequence of score blocks.
#pragma once

#include "core/long_sum.cuh"

namespace truetile::kernels {

// What turns accumulated rows into results.
template <int kRows>
struct Totals {
  float normalizer[kRows];
  float lse[kRows];
  Denominator denominator[kRows];  // without a sink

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

using RowTotals = Totals<kThreadRows>;

// The softmax's own Carry, for a P that is rounded to `kElement`.
template <Element kElement>
struct SoftmaxCarry {
  // Each part starts this far below the row's maximum, in base 2. Beside one heavy key, float16
  // would otherwise round to 0 the P of many keys that together matter.
  static constexpr float kDrop = kElement == Element::float16 ? 16 : 0;

  float4 sums;     // of the two rows, and the maxima to which those are relative
  float4 highest;  // the two rows' highest references
};

// In base 2: the P of the reference, and the largest P.
struct WindowBounds {
  int floor;
  int ceiling;
};

// bfloat16 has the range of float32, so P V has room only in float32's longer subnormals, and below
// the largest values.
constexpr WindowBounds usual_bounds(Element element) {
  return element == Element::float16 ? WindowBounds{0, 15} : WindowBounds{-8, 8};
}

// Scores are taken relative to a reference, which is a maximum from some earlier block. It moves
// only when P would grow by 2^15 or more, so with a trained model's logits hardly any block needs
// an exchange between lanes or a rescaling.
template <Element kElement, WindowBounds kBounds = usual_bounds(kElement)>
struct SoftmaxWindow {
  static constexpr int kFloor = kBounds.floor;
  static constexpr int kCeiling = kBounds.ceiling;

  // A product of scales that underflows to 0 would make NaN of a masked score.
  explicit TT_DEVICE SoftmaxWindow(float factor)
      : to_log2(factor < 0x1p-126F ? 0x1p-126F : factor) {}

  TT_DEVICE float shift_of(float reference) const { return fmaf(reference, to_log2, -kFloor); }

  // A row that saw no key gets normalizer 0 and LSE -inf.
  TT_DEVICE void finish(auto& totals, int row, float reference, float sum,
                        float rounded_sum) const {
    totals.normalizer[row] = sum == 0 ? 0 : ptx::reciprocal(rounded_sum);
    totals.lse[row] =
        fmaf(reference, to_log2 * kLn2, ptx::log2(sum * ptx::power_of_two(-kFloor)) * kLn2);
    totals.denominator[row] = {sum == 0 ? -ptx::infinity() : shift_of(reference), sum};
  }

  float to_log2;
};

// Finite, so that a row with every score masked needs no special case.
inline constexpr float kNoMaximum = -kLargestFloat;

// A fused multiply-add leaves the rounding error of the shift in the exponent, where that of a huge
// logit would overflow. Past this size the maximum is subtracted first, which is exact.
inline constexpr float kLargestFusedShift = 2048;

// Of an integer that was added to the bits of kIntegerBias.
TT_DEVICE float unbiased(int bits) { return __int_as_float(bits) - kIntegerBias; }

// For scores in the fragments of a warp's registers.
//
// A dominant P is no power of two, and is rounded to `kElement` like the others. So the output is
// normalised by a sum in which each thread's share of a block counts as rounded in the way that its
// largest element is. That cancels the error where one key or equal keys dominate.
//
// Unless it `kSums` P, an MMA does, as a further column of the output.
template <Element kElement, bool kSums = true, WindowBounds kBounds = usual_bounds(kElement)>
class OnlineSoftmax {
 public:
  explicit TT_DEVICE OnlineSoftmax(float to_log2) : window_(to_log2) {}

  // Replaces S by P. `kByIntegers` finds maxima in half the instructions while they are positive,
  // which gains 2% where power bounds an H100. An `output` that no MMA is using is rescaled at
  // once.
  template <bool kFirstBlock = false, bool kByIntegers = false, int kKeys>
  TT_DEVICE void absorb(Accumulator<kKeys>& scores, const SoftmaxCarry<kElement>& carry,
                        auto&... output) {
    float top[kThreadRows];
    float shift[kThreadRows];
    const auto find_tops = [&] {
      for (int row = 0; row < kThreadRows; ++row) top[row] = own_max(scores, row);
    };
    const bool by_integers = kByIntegers && !kFirstBlock && !was_negative_;
    if (!by_integers) {
      find_tops();
    } else {  // positive floats compare as integers do
      for (int row = 0; row < kThreadRows; ++row)
        top[row] = __int_as_float(own_max_as_integers(scores, row));
    }
    if constexpr (kByIntegers)
      was_negative_ = ptx::any_lane((__float_as_int(top[0]) | __float_as_int(top[1])) < 0);
    const bool misled = by_integers && was_negative_;
    moved_ = kFirstBlock || ptx::any_lane(outgrows(top, shift, misled));
    if (moved_) [[unlikely]] {
      if (misled) find_tops();
      move_max<kFirstBlock>(carry, top, shift, false, [&] {
        scores.for_each([&](float& score, int row, int) { score -= max_[row]; });
      });
      (output.scale_rows(correction_), ...);
    }
    exponentiate(scores, top, shift, [&](int row, int index) {
      return fmaf(scores.at(row, index), window_.to_log2, -shift[row]);
    });
  }

  // The same for a later block of scores that are `integers` times the factor of their row. Their
  // bias goes into the shift, which it rounds by up to one step of theirs. P has no room for that
  // where the steps are coarse, so there the maximum is subtracted first.
  template <int kKeys>
  TT_DEVICE void absorb(Accumulator<kKeys, int>& integers, const float (&factors)[kThreadRows],
                        Accumulator<kKeys>& probs, const SoftmaxCarry<kElement>& carry) {
    constexpr float kCoarseStep = 0.25F;
    const auto score_of = [&](int bits, int row) {
      return __fmul_rn(unbiased(bits), factors[row]);
    };
    float top[] = {score_of(own_max_as_integers(integers, 0), 0),
                   score_of(own_max_as_integers(integers, 1), 1)};
    float step[] = {factors[0] * window_.to_log2, factors[1] * window_.to_log2};
    float bias = kIntegerBias;
    float shift[kThreadRows];
    const bool coarse = fmaxf(step[0], step[1]) > kCoarseStep;
    moved_ = ptx::any_lane(outgrows(top, shift, coarse));
    if (moved_) [[unlikely]] {
      move_max<false>(carry, top, shift, coarse, [&] {
        integers.for_each([&](int& bits, int row, int) {
          bits = __float_as_int(score_of(bits, row) - max_[row]);
        });
        step[0] = step[1] = window_.to_log2;
        bias = 0;
      });
    }
    exponentiate(probs, top, shift, [&](int row, int index) {
      return fmaf(__int_as_float(integers.at(row, index)), step[row],
                  -fmaf(bias, step[row], shift[row]));
    });
  }

  // Makes the rounded P of a later block without looking for its maximum, and leaves the scores
  // as they are. False if the reference cannot stay, so that the block must be absorbed after all.
  //
  // One bit says whether a P is 2 or more, so one instruction checks four. A maximum of the pairs
  // would allow any ceiling, but makes ptxas copy each.
  template <int kKeys>
  TT_DEVICE bool speculate(Accumulator<kKeys>& scores, Operand<kKeys>& probs) const {
    static_assert(!kSums && kBounds.ceiling == 0);
    constexpr u32 kTwoOrMore = 0x40004000;
    const float shift[] = {window_.shift_of(max_[0]), window_.shift_of(max_[1])};
    Accumulator<kKeys> unrounded;
    unrounded.for_each([&](float& prob, int row, int index) {
      prob = ptx::exp2(fmaf(scores.at(row, index), window_.to_log2, -shift[row]));
    });
    unrounded.template round_into<kElement>(probs);
    u32 bits = 0;
#pragma unroll
    for (const auto& slice : probs.slices) bits |= slice[0] | slice[1] | slice[2] | slice[3];
    return !ptx::any_lane(is_huge(shift) | ((bits & kTwoOrMore) != 0));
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
  TT_DEVICE float2 end_part(SoftmaxCarry<kElement>& carry, bool first, bool last) {
    const float4 earlier = first ? float4{0, 0, max_[0], max_[1]} : ptx::load_local(carry.sums);
    const float2 factors = {ptx::exp2((earlier.z - max_[0]) * window_.to_log2),
                            ptx::exp2((earlier.w - max_[1]) * window_.to_log2)};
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

  // Of a finished output, whose last columns hold the sums if this does not.
  template <int kColumns>
  TT_DEVICE RowTotals finish(Accumulator<kColumns>& output) const {
    if constexpr (kSums) {
      return finish();
    } else {
      RowTotals totals;
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const float sum = output.at(row, output.kPerRow - 1);
        window_.finish(totals, row, max_[row], sum, sum);
      }
      return totals;
    }
  }

  TT_DEVICE RowTotals finish() const {
    RowTotals totals;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float sum = ptx::sum_lanes<4>(sum_[row]);
      window_.finish(totals, row, max_[row], sum, sum + ptx::sum_lanes<4>(excess_[row]));
    }
    return totals;
  }

 private:
  template <int kKeys>
  static TT_DEVICE float own_max(Accumulator<kKeys>& scores, int row) {
    float chains[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
    for (int index = 2; index < Accumulator<kKeys>::kPerRow; ++index)
      chains[index % 2] = fmaxf(chains[index % 2], scores.at(row, index));
    return fmaxf(chains[0], chains[1]);
  }

  // One instruction takes three integers.
  template <int kKeys, class Bits>
  static TT_DEVICE int own_max_as_integers(Accumulator<kKeys, Bits>& scores, int row) {
    const auto at = [&](int index) { return __builtin_bit_cast(int, scores.at(row, index)); };
    int chains[2] = {at(0), at(1)};
#pragma unroll
    for (int index = 2; index < Accumulator<kKeys>::kPerRow; ++index) {
      int& chain = chains[index / 2 % 2];
      chain = ::max(chain, at(index));
    }
    return ::max(chains[0], chains[1]);
  }

  // Whether the reference must move, or `anyway`. Leaves the shifts for one that stays.
  TT_DEVICE bool outgrows(const float (&top)[kThreadRows], float (&shift)[kThreadRows],
                          bool anyway) const {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      shift[row] = window_.shift_of(max_[row]);
      anyway |= fmaf(top[row], window_.to_log2, -shift[row]) > window_.kCeiling;
      anyway |= fabsf(shift[row]) > kLargestFusedShift;
    }
    return anyway;
  }

  template <int kKeys>
  TT_DEVICE void exponentiate(Accumulator<kKeys>& probs, const float (&top)[kThreadRows],
                              const float (&shift)[kThreadRows], auto power_of) {
    // The block's share is the growth of the sum, which spares the registers for a sum of its own.
    const auto error = [&](int row) {
      return rounding_error(fmaf(top[row], window_.to_log2, -shift[row]));
    };
    const u32 errors = ptx::pack<Element::bfloat16>(error(0), error(1));
    if (kSums) add_excess(errors, -1);
    probs.for_each([&](float& prob, int row, int index) {
      prob = ptx::exp2(power_of(row, index));
      if (kSums) sum_[row] += prob;
    });
    if (kSums) add_excess(errors, 1);
  }

  static TT_DEVICE bool is_huge(const float (&shift)[kThreadRows]) {
    return fmaxf(fabsf(shift[0]), fabsf(shift[1])) > kLargestFusedShift;
  }

  // Relative, of the P that is 2^power.
  static TT_DEVICE float rounding_error(float power) {
    const float prob = ptx::exp2(fmaxf(power, -120));
    return fmaf(ptx::widen(ptx::pack<kElement>(prob, 0), kElement), ptx::reciprocal(prob), -1);
  }

  TT_DEVICE void add_excess(u32 errors, float sign) {
    ptx::pin(errors);
    excess_[0] = fmaf(__uint_as_float(errors << 16), sign * sum_[0], excess_[0]);
    excess_[1] = fmaf(__uint_as_float(errors), sign * sum_[1], excess_[1]);
  }

  // Finds the `least` that the next maximum may be.
  TT_DEVICE void start_part(const auto& carry, float (&least)[kThreadRows]) {
    const float4 highest = ptx::load_local(carry.highest);
    const float drop = carry.kDrop * ptx::reciprocal(window_.to_log2);
    max_[0] = ptx::load_local(carry.sums).z;
    least[0] = fmaxf(highest.x - drop, kNoMaximum);
    least[1] = fmaxf(highest.y - drop, kNoMaximum);
  }

  // `subtract()` takes the maximum off the scores, where it is too large for a fused shift, or
  // `anyway`.
  template <bool kFirstBlock>
  TT_DEVICE void move_max(const SoftmaxCarry<kElement>& carry, float (&top)[kThreadRows],
                          float (&shift)[kThreadRows], bool anyway, auto subtract) {
    float least[] = {max_[0], max_[1]};
    if (!kFirstBlock && carry.kDrop > 0 && ptx::any_lane(max_[0] == -ptx::infinity())) [[unlikely]]
      start_part(carry, least);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float previous = max_[row];
      max_[row] = ptx::max_lanes<4>(fmaxf(top[row], least[row]));
      correction_[row] = ptx::exp2((previous - max_[row]) * window_.to_log2);
      sum_[row] *= correction_[row];
      excess_[row] *= correction_[row];
      shift[row] = window_.shift_of(max_[row]);
    }
    anyway |= is_huge(shift);
    if (ptx::any_lane(anyway)) [[unlikely]] {
      subtract();
      for (int row = 0; row < kThreadRows; ++row) top[row] -= max_[row];
      shift[0] = shift[1] = -window_.kFloor;
    }
  }

  SoftmaxWindow<kElement, kBounds> window_;
  float max_[kThreadRows] = {kNoMaximum, kNoMaximum};
  float sum_[kThreadRows] = {};     // this thread's share; lanes are added up once, in finish()
  float excess_[kThreadRows] = {};  // of the rounded P over that
  float correction_[kThreadRows];
  bool moved_;
  bool was_negative_ = true;  // some lane's top, in the last block
};

}  // namespace truetile::kernels
