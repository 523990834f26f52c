// Whether the product of the folded operands is accurate enough to keep. Every kernel of the fast
// route asks for itself, and all get the same answer.
#pragma once

#include "common/fold.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

// A block d binades below its row's top is rounded to about 2^(d - 18) of its own size. That only
// shows where the other operand is so much larger there that the block's products matter.
inline constexpr int kMostDepth = 17;  // of both operands together

// With the 2.3e-3 that rounding to bfloat16 can cost, this stays under 3e-3.
inline constexpr float kMostAuditedError = 1.5e-3F;

// For a whole warp.
TT_DEVICE bool folding_is_accurate(const FoldReports& reports) {
  constexpr int kLoads = 5;  // all at once, for up to 160 reports
  u32 depths[2] = {};
  float squared_error = 0;
  for (int first = 0; first < reports.count; first += kLoads * kWarpThreads) {
    u64 words[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = first + i * kWarpThreads + ptx::lane();
      words[i] =
          index < reports.count ? __ldcg(reinterpret_cast<const u64*>(reports.data + index)) : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto report = __builtin_bit_cast(FoldReport, words[i]);
      depths[0] = max(depths[0], u32{report.depths[0]});
      depths[1] = max(depths[1], u32{report.depths[1]});
      squared_error += report.squared_error;
    }
  }
  const u32 depth = ptx::warp_max(depths[0]) + ptx::warp_max(depths[1]);
  const float limit = kMostAuditedError * kMostAuditedError * kAuditsPerBlock * reports.count;
  return ptx::any_lane(ptx::sum_lanes<kWarpThreads>(squared_error) <= limit && depth <= kMostDepth);
}

// For the kernels that follow the FP8 product, which has waited for the reports. If they have
// nothing to do they leave at once, but for one thread that keeps the stream in order.
TT_DEVICE bool leaves_to_fast_route(const FoldReports& reports) {
  if (reports.data == nullptr) return false;
  ptx::let_next_grid_launch();
  if (!folding_is_accurate(reports)) return false;
  if (blockIdx.x == 0 && threadIdx.x == 0) ptx::wait_for_previous_grid();
  return true;
}

}  // namespace truetile::kernels
