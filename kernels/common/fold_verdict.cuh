// Whether the product of the folded operands is accurate enough to keep. Every kernel of the fast
// route asks for itself. The product goes by the first pass, and those after it by all rows.
#pragma once

#include "common/fold.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

// For a whole warp.
TT_DEVICE bool early_rows_fold_well(const FoldReports& reports) {
  constexpr int kLoads = 5;  // all at once, for up to 160 reports
  u32 refused = 0;
#pragma unroll 1
  for (int first = 0; first < reports.count; first += kLoads * kWarpThreads) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = first + i * kWarpThreads + ptx::lane();
      refused |= index < reports.count ? __ldcg(reports.data + index) : 0;
    }
  }
  return !ptx::any_lane(refused != 0);
}

// For the kernels that follow the FP8 product. They start only once all its blocks have, and have
// waited for the reports, so they keep no block from the rows that they wait for. If they have
// nothing to do they leave once all is folded, but for one thread that keeps the stream in order.
TT_DEVICE bool leaves_to_fast_route(const FoldReports& reports) {
  if (reports.data == nullptr) return false;
  ptx::let_next_grid_launch();
  const bool all_folded = ptx::any_lane(ptx::load_acquire(&reports.late->rows_left) == 0);
  if (!all_folded) {
    if (!early_rows_fold_well(reports)) return false;  // and so no more will be
    ptx::wait_for_zero(&reports.late->rows_left);
  }
  __syncwarp();
  const u32 late_refused = __ldcg(&reports.late->refused);
  if (!early_rows_fold_well(reports) || ptx::any_lane(late_refused != 0)) return false;
  if (blockIdx.x == 0 && threadIdx.x == 0) ptx::wait_for_previous_grid();
  return true;
}

}  // namespace truetile::kernels
