// What holds a warp-specialised kernel together: pipelines of shared-memory stages from a producer
// to the consumer warpgroups, the ping-pong barrier, and the split of a CTA into roles.
#pragma once

#include "core/params.hpp"
#include "core/smem_tile.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"

namespace truetile::kernels::sm90 {

// The barriers of a ring of stages. With `kClusterSize` > 1 every CTA's producer writes into every
// CTA's stage, so a stage is empty only when the consumers of all CTAs have released it.
template <int kStages, int kClusterSize = 1>
struct Pipeline {
  ptx::Mbarrier full[kStages];
  ptx::Mbarrier empty[kStages];

  TT_DEVICE void init(int consumers, int producers = 1) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers * kClusterSize);
    }
  }
};

// One role's position in a pipeline.
template <int kStages, int kClusterSize = 1>
class PipelineState {
 public:
  explicit TT_DEVICE PipelineState(Pipeline<kStages, kClusterSize>& barriers)
      : barriers_(barriers) {}

  TT_DEVICE u32 count() const { return count_; }
  TT_DEVICE int stage() const { return count_ % kLap; }
  TT_DEVICE u32 parity() const { return count_ / kLap % 2; }
  TT_DEVICE ptx::Mbarrier& full() const { return barriers_.full[stage()]; }
  TT_DEVICE ptx::Mbarrier& empty() const { return barriers_.empty[stage()]; }

  TT_DEVICE void wait_until_empty() const { barriers_.empty[stage()].wait(parity() ^ 1); }
  TT_DEVICE void wait_until_full() const { full().wait(parity()); }

  TT_DEVICE void advance() {
    ++count_;
    if (kLap != kStages && stage() == kStages) count_ += kLap - kStages;
  }

  TT_DEVICE void skip(int stages) {
    static_assert(kLap == kStages);
    count_ += stages;
  }

  TT_DEVICE PipelineState further(int stages) const {
    PipelineState state = *this;
    state.skip(stages);
    return state;
  }

  // One thread speaks for the warpgroup, so all four warps must be past their use of the stage.
  // A completed wgmma implies that: it needs all four to have issued it.
  static TT_DEVICE void release(ptx::Mbarrier& empty, bool condition = true) {
    const int thread = threadIdx.x % kWarpgroupThreads;
    if constexpr (kClusterSize == 1) {
      empty.arrive(condition && thread == 0);
    } else {
      empty.arrive_in_cta(thread % kClusterSize, condition && thread < kClusterSize);
    }
  }

  TT_DEVICE void release_and_advance() {
    release(empty());
    advance();
  }

 private:
  // The count skips to a power of two after each lap, which spares divisions.
  static constexpr u32 kLap = kStages & (kStages - 1) ? 256 : kStages;

  Pipeline<kStages, kClusterSize>& barriers_;
  u32 count_ = 0;
};

// Starts to load the pipeline's next stage, as soon as that is free. CTAs share the load unless
// each needs rows of its own.
template <bool kShared = true, class Tile, int kStages, int kClusterSize>
TT_DEVICE void load_next(Tile (&stages)[kStages], PipelineState<kStages, kClusterSize>& state,
                         const TensorMap& map, ptx::BoxCorner corner) {
  state.wait_until_empty();
  stages[state.stage()].template load<kShared ? kClusterSize : 1>(map, corner, state.full());
  state.advance();
}

// One warp's place in a tile scheduler that hands out its `kSlots` through a `pipeline`.
template <class Scheduler>
class WorkTileReader {
 public:
  explicit TT_DEVICE WorkTileReader(Scheduler& scheduler) : scheduler_(scheduler) {}

  TT_DEVICE u32 count() const { return count_; }

  TT_DEVICE auto& wait(u32 ahead = 0) const {
    const u32 count = count_ + ahead;
    scheduler_.pipeline.full[count % Scheduler::kSlots].wait(count / Scheduler::kSlots % 2);
    return scheduler_[count];
  }

  TT_DEVICE void release_and_advance() {
    __syncwarp();
    scheduler_.pipeline.empty[count_++ % Scheduler::kSlots].arrive(ptx::lane() == 0);
    __syncwarp();  // or ptxas may take the loop for divergent, and give up its uniform registers
  }

  TT_DEVICE void for_each(auto visit) {
#pragma unroll 1
    for (;; release_and_advance()) {
      auto& work = wait();
      if (!work.exists()) return;
      visit(work);
    }
  }

 private:
  Scheduler& scheduler_;
  u32 count_ = 0;
};

// Named barriers of the consumer warpgroups. Barrier 0 belongs to __syncthreads, and the next four
// each to a consumer.
inline constexpr int kFirstSharedBarrier = 5;

TT_DEVICE void sync_warpgroup(int consumer) {
  ptx::named_barrier_sync(1 + consumer, kWarpgroupThreads);
}

// Ping-pong: warpgroups take turns to issue their MMAs, so that the softmax of one runs under the
// MMAs of another. A turn lasts from wait() to signal(), and every warpgroup must take the same
// number of turns.
template <int kWarpgroups, bool kEnabled = true>
class PingPongBarrier {
 public:
  explicit TT_DEVICE PingPongBarrier(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) signal();
  }

  TT_DEVICE void wait() const {
    if (kEnabled) ptx::named_barrier_sync(kFirstSharedBarrier + warpgroup_, 2 * kWarpgroupThreads);
  }

  TT_DEVICE void signal() const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    if (kEnabled) ptx::named_barrier_arrive(kFirstSharedBarrier + next, 2 * kWarpgroupThreads);
  }

 private:
  int warpgroup_;
};

// The frame of a warp-specialised kernel. `set_up` runs in one thread, while the kernel before may
// still be running; `produce` in each warp of the warpgroups before the consumers, and `consume` in
// each of the others, with its number among its kind. A kernel that needs nothing from the one
// before it need not wait for it first. `while_waiting` runs before that wait, in a warp of the
// last consumer but one.
template <auto kConfig, bool kWaitsFirst = true>
TT_DEVICE void run_roles(auto set_up, auto produce, auto consume, auto... while_waiting) {
  constexpr int kClusterSize = cluster_ctas(kConfig);
  constexpr int kProducers = kConfig.threads() / kWarpgroupThreads - kConfig.warpgroups;
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  if (warp == 0 && ptx::elect_one()) {
    set_up();
    ptx::fence_barrier_init();
  }
  __syncthreads();
  if constexpr (kClusterSize > 1) ptx::cluster_sync_relaxed();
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
    if constexpr (requires { kConfig.ctas_per_sm(); }) {
      ptx::grow_registers<consumer_registers(kConfig.warpgroups, kConfig.producer_registers(),
                                             kProducers, kConfig.ctas_per_sm())>();
    } else if constexpr (!requires { kConfig.scorer_registers; }) {
      ptx::grow_registers<consumer_registers(kConfig.warpgroups, kConfig.producer_registers(),
                                             kProducers)>();
    }
    consume(warp - 4 * kProducers);
  }
  // What follows this kernel takes its end for the end of the one before as well.
  if constexpr (!kWaitsFirst) ptx::wait_for_previous_grid();
  // A CTA must outlive its peer's arrivals on its barriers.
  if constexpr (kClusterSize > 1) ptx::cluster_sync();
}

}  // namespace truetile::kernels::sm90
