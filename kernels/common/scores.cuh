// The score policy: what happens to q.k before the mask.
#pragma once

#include "common/band.hpp"
#include "common/element.cuh"
#include "common/fragment.cuh"
#include "common/paged_item.cuh"
#include "common/score_params.hpp"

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
  TT_DEVICE void cap(Accumulator<kKeys>& scores) const {
    scores.for_each(
        [&](float& score, int, int) { score = ptx::tanh(score * params_.before_tanh); });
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

  // For a warp's rows of an item.
  TT_DEVICE PackedScoreModifier(const ScoreParams& params, float key_scale, const Item& item,
                                const PackedRows& rows)
      : PackedScoreModifier(params, key_scale) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const PackedRow row = rows[fragment_row(i, ptx::fresh_lane())];
      place_row(i, item.request.band.position(row.token), item.request.index, row.head);
    }
  }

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

}  // namespace truetile::kernels
