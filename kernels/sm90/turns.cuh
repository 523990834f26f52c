// Named barriers of the consumer warpgroups.
#pragma once

#include "ptx/warp.cuh"

namespace truetile::kernels::sm90 {

// Barrier 0 belongs to __syncthreads, and the next three each to a consumer.
inline constexpr int kFirstSharedBarrier = 4;

TT_DEVICE void sync_warpgroup(int consumer) {
  ptx::named_barrier_sync(1 + consumer, kWarpgroupThreads);
}

// Warpgroups take turns to issue their products, so that the softmax of one runs under the products
// of another. Each must take the same number of turns.
template <int kWarpgroups, bool kEnabled = true>
class Turns {
 public:
  explicit TT_DEVICE Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  TT_DEVICE void take() const {
    if (kEnabled) ptx::named_barrier_sync(kFirstSharedBarrier + warpgroup_, 2 * kWarpgroupThreads);
  }

  TT_DEVICE void pass() const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    if (kEnabled) ptx::named_barrier_arrive(kFirstSharedBarrier + next, 2 * kWarpgroupThreads);
  }

 private:
  int warpgroup_;
};

}  // namespace truetile::kernels::sm90
