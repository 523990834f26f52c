// The score policy: what happens to q.k before the mask.
#pragma once

#include "attention/backward_params.hpp"
#include "core/element.cuh"
#include "core/fragment.cuh"
#include "core/long_sum.cuh"
#include "core/schedule.hpp"
#include "ptx/copy.cuh"

namespace truetile::kernels {

// Leaves scores in a unit that `ScoreParams::to_log2` turns into base-2 logits, so that plain
// attention does nothing here and softmax applies the scale for free.
class ScoreModifier {
 public:
  TT_DEVICE ScoreModifier(const ScoreParams& params, int warp_position)
      : params_(params), diagonal_(warp_position + fragment_row(0) - fragment_column()) {}

  TT_DEVICE void read_slope(int batch, int head) {
    if (params_.slopes.data != nullptr) slope_ = lookup(params_.slopes, batch, head);
  }

  template <int kKeys>
  TT_DEVICE void cap(Accumulator<kKeys>& scores, float key_scale = 1) const {
    const float factor = params_.before_tanh * key_scale;
    scores.for_each([&](float& score, int, int) { score = ptx::tanh(score * factor); });
  }

  template <int kKeys>
  TT_DEVICE void bias(Accumulator<kKeys>& scores, int first_key) const {
    const auto distance = static_cast<float>(diagonal_ - first_key);
    scores.for_each([&](float& score, int row, int index) {
      const auto offset = static_cast<float>(8 * row - scores.column_offset(index));
      score = fmaf(-slope_, fabsf(distance + offset), score * params_.before_bias);
    });
  }

 private:
  const ScoreParams& params_;
  int diagonal_;
  float slope_ = 0;
};

// The same steps where each of the thread's rows has its own position and head, and where the keys
// have a scale of their own.
class PackedScoreModifier {
 public:
  TT_DEVICE PackedScoreModifier(const ScoreParams& params, float key_scale)
      : params_(params),
        first_factor_((params.softcap ? params.before_tanh : params.before_bias) * key_scale) {}

  TT_DEVICE void place_row(int row, int position, int batch, int head) {
    diagonals_[row] = position - fragment_column();
    slopes_[row] = params_.slopes.data != nullptr ? lookup(params_.slopes, batch, head) : 0;
  }

  template <int kKeys>
  TT_DEVICE void apply(Accumulator<kKeys>& scores, int first_key) const {
    if (params_.softcap) {
      scores.for_each([&](float& score, int, int) { score = ptx::tanh(score * first_factor_); });
    }
    const float factor = params_.softcap ? params_.before_bias : first_factor_;
    scores.for_each([&](float& score, int row, int index) {
      const float distance =
          static_cast<float>(diagonals_[row] - first_key) - scores.column_offset(index);
      score = fmaf(-slopes_[row], fabsf(distance), score * factor);
    });
  }

 private:
  const ScoreParams& params_;
  float first_factor_;
  int diagonals_[kThreadRows];
  float slopes_[kThreadRows];
};

// From a block of scores back to P, and from dP on to dS.

// One statistic of each query in a block whose columns are queries, in shared memory.
template <int kColumns>
struct alignas(16) ColumnValues {
  float2 pairs[kColumns / 2];

  // Called by a whole warp, which it keeps converged: lanes that went ahead would spin on a barrier
  // that the others have yet to reach. Columns past the `present` ones get zeros.
  TT_DEVICE void start_copy(const Statistic* source, float Statistic::* member, int present) {
#pragma unroll 1
    for (int first = 0; first < kColumns; first += kWarpThreads) {
      const int index = min(first + ptx::fresh_lane(), kColumns - 1);
      ptx::copy_word(&pairs->x + index, &(source[min(index, present - 1)].*member),
                     index < present ? 4 : 0);
    }
  }

  // The value of the thread's `index`th element in a row.
  TT_DEVICE float at(int index) const {
    const float2 pair = pairs[index / 2 * 4 + ptx::lane() % 4];
    return index % 2 == 0 ? pair.x : pair.y;
  }

  TT_DEVICE void fill(Accumulator<kColumns>& block) const {
    block.for_each([&](float& value, int, int index) { value = at(index); });
  }
};

// The log sums that a thread needs for a block, in registers. They are read well ahead: while MMAs
// saturate shared memory, a load from it takes up to 500 cycles. A kernel that is short of
// registers holds only the first `kHeld`.
template <int kColumns, int kHeld = kColumns / 4>
struct ColumnLogSums {
  const ColumnValues<kColumns>* all;
  float values[kHeld];
  bool any_huge;

  TT_DEVICE void read(const ColumnValues<kColumns>& source) {
    float largest = 0;  // between them, the lanes see every column
#pragma unroll
    for (int first = 0; first < kColumns / 2; first += kWarpThreads) {
      const float2 pair = source.pairs[min(first + ptx::lane(), kColumns / 2 - 1)];
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
#pragma unroll
    for (int index = 0; index < kHeld; ++index) values[index] = source.at(index);
    all = &source;
    any_huge = ptx::any_lane(largest > kHugeLogSum);
  }

  TT_DEVICE bool huge() const { return any_huge; }

  TT_DEVICE float at(int /*row*/, int index) const {
    return index < kHeld ? values[index] : all->at(index);
  }
};

// The same where the rows are queries.
struct RowLogSums {
  float values[kThreadRows];
  bool any_huge;

  TT_DEVICE RowLogSums(float upper, float lower)
      : values{upper, lower},
        any_huge(ptx::any_lane(fmaxf(fabsf(upper), fabsf(lower)) > kHugeLogSum)) {}

  TT_DEVICE bool huge() const { return any_huge; }
  TT_DEVICE float at(int row, int /*index*/) const { return values[row]; }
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

// The P of a long row is too small for float16, so P and dS are made 2^boost times larger. That
// leaves a uniform P at 2^-14 or more, and no element above 2^15.
template <Element kElement>
TT_DEVICE int boost_of(const Band& band, bool rows_are_keys, u32 part_steps) {
  if constexpr (kElement != Element::float16) return 0;
  constexpr int kLeastBoost = 2;  // below which they lose no more than in bfloat16
  const int width =
      min(rows_are_keys ? band.queries : band.keys, band.end_offset - band.begin_offset);
  const int boost = __clz(part_steps * kMmaDepth) - __clz(max(width, 0));
  return boost < kLeastBoost ? 0 : boost;
}

// Replaces scores by P, which the mask has yet to zero.
template <int kColumns, class LogSums>
TT_DEVICE void recompute_probs(Accumulator<kColumns>& scores, const LogSums& log_sums,
                               float to_log2, int boost) {
  scores.for_each([&](float& score, int row, int index) {
    score = ptx::exp2(fmaf(score, to_log2, -log_sums.at(row, index)));
  });
  if (log_sums.huge() || boost != 0) [[unlikely]] {
    scores.for_each(
        [&](float& prob, int, int) { prob = (prob > 1 ? 1 : prob) * ptx::power_of_two(boost); });
  }
}

// The same but for the exponentials, for a caller that wants no branch after those.
template <int kColumns>
TT_DEVICE void recompute_log_probs(Accumulator<kColumns>& scores,
                                   const ColumnLogSums<kColumns>& log_sums, float to_log2,
                                   int boost) {
  scores.for_each([&](float& score, int row, int index) {
    score = fmaf(score, to_log2, -log_sums.at(row, index));
  });
  if (log_sums.huge() || boost != 0) [[unlikely]] {
    scores.for_each([&](float& exponent, int, int) {
      exponent = exponent > 0 ? 0 : exponent;
      if (boost != 0) exponent += static_cast<float>(boost);
    });
  }
}

}  // namespace truetile::kernels
