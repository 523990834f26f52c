// The frame of a warp-specialised kernel.
#pragma once

#include "common/swizzled_tile.cuh"
#include "ptx/mbarrier.cuh"
#include "sm90/block.hpp"

namespace truetile::kernels::sm90 {

// `set_up` runs in one thread, while the kernel before may still be running; `produce` in each warp
// of the warpgroups before the consumers, and `consume` in each of the others, with its number
// among its kind. A kernel that needs nothing from the one before it need not wait for it first.
// `while_waiting` runs before that wait, in a warp of the last consumer but one.
template <auto kConfig, bool kWaitsFirst = true>
TT_DEVICE void run_roles(auto set_up, auto produce, auto consume, auto... while_waiting) {
  constexpr int kBlocks = kConfig.cluster_blocks;
  constexpr int kProducers = kConfig.threads() / kWarpgroupThreads - kConfig.warpgroups;
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  if (warp == 0 && ptx::elect_one()) {
    set_up();
    ptx::fence_barrier_init();
  }
  __syncthreads();
  if constexpr (kBlocks > 1) ptx::cluster_sync_relaxed();
  if (warp == 4 * kProducers + 4 * (kConfig.warpgroups - 2)) (while_waiting(), ...);
  if constexpr (kWaitsFirst) {
    ptx::wait_for_previous_grid();
  } else {
    __threadfence();  // drops what L1 holds from before the kernels that have finished
  }
  ptx::let_next_grid_launch();

  if (warp < 4 * kProducers) {
    ptx::shrink_registers<kConfig.producer_registers()>();
    produce(warp);
  } else {
    // Consumers of several kinds divide the registers themselves.
    if constexpr (!requires { kConfig.scorer_registers; }) {
      ptx::grow_registers<consumer_registers(kConfig.warpgroups, kConfig.producer_registers(),
                                             kProducers)>();
    }
    consume(warp - 4 * kProducers);
  }
  // What follows this kernel takes its end for the end of the one before as well.
  if constexpr (!kWaitsFirst) ptx::wait_for_previous_grid();
  // A block must outlive its peer's arrivals on its barriers.
  if constexpr (kBlocks > 1) ptx::cluster_sync();
}

}  // namespace truetile::kernels::sm90
