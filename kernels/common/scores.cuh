// The score policy: what happens to q.k before the mask.
#pragma once

#include "common/band.hpp"
#include "common/element.cuh"
#include "common/fragment.cuh"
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

}  // namespace truetile::kernels
