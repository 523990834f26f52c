// Divides a paged attention call into items of work, from the real lengths, in one block.
#pragma once

#include "common/paged_queue.cuh"
#include "common/paged_shares.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

struct SchedulePaged {
  static TT_DEVICE void run(const SchedulePagedParams& params) {
    __shared__ PagedQueue::Shared queue;
    __shared__ PagedShares::Shared shares;
    queue.clear();
    shares.clear();
    __syncthreads();
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    if (params.teams > 0) {
      PagedShares::cut(params, shares);
    } else {
      PagedQueue::fill(params, queue);
    }
  }
};

}  // namespace truetile::kernels
