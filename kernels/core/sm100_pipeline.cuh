// What holds a Blackwell kernel together. One warp of a cluster's first CTA, the leader, issues the
// MMAs of both. So whatever an MMA waits for arrives on the leader's barrier, and each commit
// arrives in both CTAs.
#pragma once

#include "core/sm100_tile.cuh"
#include "core/sm90_pipeline.cuh"

namespace truetile::kernels::sm100 {

using sm90::Pipeline, sm90::PipelineState, sm90::WorkTileReader;

template <int kClusterSize>
TT_DEVICE int rank_in() {
  return kClusterSize == 1 ? 0 : ptx::cluster_rank();
}

// Waits for a barrier's phase of this number, and for the use of tensor memory that it reports.
// Phase -1 is complete from the start.
TT_DEVICE void await(ptx::Mbarrier& barrier, u32 phase) {
  barrier.wait(phase % 2);
  ptx::fence_tmem_after();
}

// One arrival for the warp, whose loads and stores of tensor memory have been waited for.
template <int kClusterSize>
TT_DEVICE void tell_leader(ptx::Mbarrier& barrier) {
  ptx::fence_tmem_before();
  __syncwarp();
  if constexpr (kClusterSize == 1) {
    barrier.arrive(ptx::elect_one());
  } else {
    barrier.arrive_in_cta(0, ptx::elect_one());
  }
}

// Waits until the stage is free, and has the leader expect so many bytes in each CTA.
template <int kClusterSize, int kStages>
TT_DEVICE void start_loading(const PipelineState<kStages>& state, u32 bytes, bool speaks = true) {
  state.wait_until_empty();
  if (speaks && rank_in<kClusterSize>() == 0) state.full().arrive_expecting(kClusterSize * bytes);
}

// A pipeline whose stages, or slots, each hold a slice of any streamed operand. One ring for all of
// them keeps every free byte loading.
template <int kSlots, int kSlotBytes>
struct alignas(1024) Slots {
  u8 bytes[kSlots][kSlotBytes];
};

// One role's position in such a ring.
template <int kClusterSize, int kSlots, int kSlotBytes>
class RingState {
 public:
  TT_DEVICE RingState(Slots<kSlots, kSlotBytes>& slots, Pipeline<kSlots>& pipeline)
      : address_(ptx::shared_address(&slots)), state_(pipeline) {}

  // `copy(operand, barrier)` starts the loads. Where a whole warp calls this, one lane `speaks`.
  template <class Operand>
  TT_DEVICE void fill(auto copy, bool speaks = true) {
    start_loading<kClusterSize>(state_, Operand::Tile::kBytes, speaks);
    copy(slot<Operand>(), state_.full());
    state_.advance();
  }

  // Fills `kCount` slots with an operand's slices along K.
  template <class Operand, int kCount>
  TT_DEVICE void load(const TensorMap& map, ptx::BoxCorner corner) {
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      fill<Operand>([&](Operand operand, ptx::Mbarrier& loaded) {
        operand.template load<kClusterSize>(map, corner, loaded);
      });
      (Operand::kFormat.major == Major::k ? corner.column : corner.row) += Operand::depth;
    }
  }

  // `multiply(operand, depth)` starts the MMAs on each. The last to use them `releases` them.
  template <class Operand, int kCount>
  TT_DEVICE void use(auto multiply, bool releases = true) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      await(state_.full(), state_.parity());
      multiply(slot<Operand>(), i * Operand::depth);
      if (releases) ptx::commit<kClusterSize>(state_.empty());
      state_.advance();
    }
  }

 private:
  template <class Operand>
  TT_DEVICE Operand slot() const {
    static_assert(Operand::Tile::kBytes <= kSlotBytes);
    return {address_ + state_.stage() * kSlotBytes};
  }

  u32 address_;
  PipelineState<kSlots> state_;
};

// The frame of a kernel. `set_up` runs in one thread, while the kernel before may still be running,
// and `work(warp)` in every warp. The CTA takes all of tensor memory, so its columns count from 0.
template <int kClusterSize>
TT_DEVICE void run_roles(u32& tmem, auto set_up, auto work) {
  const auto sync = [] {
    ptx::fence_tmem_before();
    ptx::cluster_sync();
    ptx::fence_tmem_after();
  };
  const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
  if constexpr (kClusterSize > 1) ptx::cluster_sync_relaxed();  // a pair allocates together
  if (warp == 0) ptx::allocate_tmem<kClusterSize>(tmem);
  if (warp == 1 && ptx::elect_one()) {
    set_up();
    ptx::fence_barrier_init();
  }
  sync();
  if (tmem != 0) __trap();
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_launch();
  work(warp);
  sync();
  if (warp == 0) ptx::free_tmem<kClusterSize>(0);
}

}  // namespace truetile::kernels::sm100
