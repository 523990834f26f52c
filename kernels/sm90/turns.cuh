// Named barriers of the consumer warpgroups.
#pragma once

#include "ptx/warp.cuh"

namespace truetile::kernels::sm90 {

// Warpgroups take turns to issue their products, so that the softmax of one runs under the products
// of another. Each must take the same number of turns.
template <int kWarpgroups>
class Turns {
 public:
  explicit TT_DEVICE Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  TT_DEVICE void take() const {
    ptx::named_barrier_sync(kFirstTurnBarrier + warpgroup_, 2 * kWarpgroupThreads);
  }

  TT_DEVICE void pass() const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    ptx::named_barrier_arrive(kFirstTurnBarrier + next, 2 * kWarpgroupThreads);
  }

  TT_DEVICE void sync_warpgroup() const {
    ptx::named_barrier_sync(kFirstWarpgroupBarrier + warpgroup_, kWarpgroupThreads);
  }

 private:
  static constexpr int kFirstTurnBarrier = 1;  // 0 belongs to __syncthreads
  static constexpr int kFirstWarpgroupBarrier = kFirstTurnBarrier + kWarpgroups;

  int warpgroup_;
};

}  // namespace truetile::kernels::sm90
