// One statistic of each query in a block whose columns are queries, as an operand of the tensor
// cores. One more step of the MMA that makes S or dP then adds it to its column. A consumer needs
// no registers for it, and waits for no load from shared memory before it starts that MMA. On an
// H100 that gains 5% at dim 64.
#pragma once

#include "attention/sm90_params.hpp"
#include "core/sm90_tile.cuh"
#include "ptx/narrow.cuh"

namespace truetile::kernels::sm90 {

// A lane's share of a block's statistics, on their way from global memory.
template <int kColumns>
struct LaneStatistics {
  static_assert(kColumns % kWarpThreads == 0);

  float values[kColumns / kWarpThreads];

  // Columns past the `present` ones get zeros.
  TT_DEVICE LaneStatistics(const Statistic* source, float Statistic::* member, int present) {
    int column = ptx::fresh_lane();
    for (float& value : values) {
      value = column < present ? source[column].*member : 0;
      column += kWarpThreads;
    }
  }

  // Turns log sums into what scores need added, so that P = exp2(to_log2 * sum). Returns whether
  // any of the block's is huge.
  TT_DEVICE bool to_score_offsets(float to_log2) {
    const float inverse = ptx::reciprocal(to_log2);
    float largest = 0;
    for (float& value : values) {
      largest = fmaxf(largest, fabsf(value));
      const float estimate = -value * inverse;
      const float excess = fmaf(estimate, to_log2, value);
      value = fabsf(estimate) < ptx::infinity() ? fmaf(-excess, inverse, estimate) : estimate;
    }
    return ptx::any_lane(largest > kHugeLogSum);
  }
};

// Each value is three bfloat16 terms, whose sum is exact, in a row of a core matrix. Both halves of
// the step's depth read that row, so the left operand is all halves.
template <int kColumns>
class alignas(128) ColumnTerms {
 public:
  struct Halves {
    u32 pairs[4] = {0x3f003f00, 0x3f003f00, 0x3f003f00, 0x3f003f00};
  };

  // By a whole warp.
  TT_DEVICE void write(const LaneStatistics<kColumns>& statistics) {
    const auto rest_of = [](float value) {
      return value - __uint_as_float(__float_as_uint(value) & 0xffff0000);
    };
    uint4* row = rows_ + ptx::fresh_lane();
    for (const float value : statistics.values) {
      const float rest = fabsf(value) == ptx::infinity() ? 0 : rest_of(value);
      *row = {ptx::pick_bytes(__float_as_uint(value), __float_as_uint(rest), 0x7632),
              __float_as_uint(rest_of(rest)) >> 16};
      row += kWarpThreads;
    }
    ptx::fence_async_proxy();
  }

  // It leaves the wgmma group open.
  TT_DEVICE void start_adding_to(Accumulator<kColumns>& block, const Halves& halves) const {
    ptx::Wgmma<kColumns, Element::bfloat16>::template run<ptx::Major::k>(
        block.values, halves.pairs,
        ptx::Descriptor::unswizzled(ptx::shared_address(rows_), 8 * sizeof(uint4), 0), true);
  }

 private:
  uint4 rows_[kColumns];
};

// Stands for log sums that the scores already have.
struct AddedLogSums {
  u32 any_huge;  // as loaded: only its use waits for it

  TT_DEVICE bool huge() const { return ptx::any_lane(any_huge != 0); }
  static TT_DEVICE float at(int /*row*/, int /*index*/) { return 0; }
};

}  // namespace truetile::kernels::sm90
