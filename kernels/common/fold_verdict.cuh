// Whether the product of the folded operands is accurate enough to keep. Every kernel of the fast
// route asks for itself. The product goes by the first pass, and those after it by all rows.
#pragma once

#include "common/fold.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

// With the 2.3e-3 that rounding to bfloat16 can cost, this stays under 3e-3.
inline constexpr float kMostAuditedError = 1.5e-3F;  // as a root mean square
inline constexpr float kMostSingleError = 5e-3F;

// For a whole warp. Judges by the first pass, and by any `findings` since.
TT_DEVICE bool folding_is_accurate(const FoldReports& reports, u32 findings = 0) {
  constexpr int kLoads = 5;  // all at once, for up to 160 reports
  float sum = 0;
  float worst = 0;
#pragma unroll 1
  for (int first = 0; first < reports.count; first += kLoads * kWarpThreads) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = first + i * kWarpThreads + ptx::lane();
      const auto report = __builtin_bit_cast(
          FoldReport,
          index < reports.count ? __ldcg(reinterpret_cast<const u64*>(reports.data + index)) : 0);
      sum += report.squared_error;
      worst = fmaxf(worst, report.squared_error);
      findings |= report.findings;
    }
  }
  if (ptx::any_lane(findings & kFoldsBadly)) return false;
  // Two such rows meet in one element, whose truncated products may add up where no audit looks.
  if (ptx::any_lane(findings & kOneSigned) && ptx::any_lane(findings & kOneSigned << 1))
    return false;
  const float mean = ptx::sum_lanes<kWarpThreads>(sum) / (kAuditsPerBlock * reports.count);
  return !ptx::any_lane(!(mean <= kMostAuditedError * kMostAuditedError) ||
                        worst > kMostSingleError * kMostSingleError);
}

// For the kernels that follow the FP8 product, which has waited for the reports. If they have
// nothing to do they leave once all is folded, but for one thread that keeps the stream in order.
TT_DEVICE bool leaves_to_fast_route(const FoldReports& reports) {
  if (reports.data == nullptr) return false;
  ptx::let_next_grid_launch();
  const bool all_folded = ptx::any_lane(ptx::load_acquire(&reports.late->rows_left) == 0);
  if (!all_folded) {
    if (!folding_is_accurate(reports)) return false;  // and so no more will be
    ptx::wait_for_zero(&reports.late->rows_left);
  }
  __syncwarp();
  if (!folding_is_accurate(reports, __ldcg(&reports.late->findings))) return false;
  if (blockIdx.x == 0 && threadIdx.x == 0) ptx::wait_for_previous_grid();
  return true;
}

}  // namespace truetile::kernels
