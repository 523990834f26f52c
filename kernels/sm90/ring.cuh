// A ring of shared-memory stages between one producer thread and the consumer warpgroups.
#pragma once

#include "ptx/tma.cuh"

namespace truetile::kernels::sm90 {

// With `kBlocks` > 1 every block's producer writes into every block's stage, so a stage is empty
// only when the consumers of all blocks have released it.
template <int kStages, int kBlocks = 1>
struct RingBarriers {
  ptx::Mbarrier full[kStages];
  ptx::Mbarrier empty[kStages];

  TT_DEVICE void init(int consumers, int producers = 1) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers * kBlocks);
    }
  }
};

// One role's position in a ring.
template <int kStages, int kBlocks = 1>
class RingCursor {
 public:
  explicit TT_DEVICE RingCursor(RingBarriers<kStages, kBlocks>& barriers) : barriers_(barriers) {}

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

  // One thread speaks for the warpgroup, so all four warps must be past their use of the stage.
  // A completed wgmma implies that: it needs all four to have issued it.
  TT_DEVICE void release_and_advance() {
    const int thread = threadIdx.x % kWarpgroupThreads;
    if constexpr (kBlocks == 1) {
      barriers_.empty[stage()].arrive(thread == 0);
    } else {
      barriers_.empty[stage()].arrive_in_block(thread % kBlocks, thread < kBlocks);
    }
    advance();
  }

 private:
  // The count skips to a power of two after each lap, which spares divisions.
  static constexpr u32 kLap = kStages & (kStages - 1) ? 256 : kStages;

  RingBarriers<kStages, kBlocks>& barriers_;
  u32 count_ = 0;
};

// Starts to load the ring's next stage, as soon as that is free. Blocks share the load unless each
// needs rows of its own.
template <bool kShared = true, class Tile, int kStages, int kBlocks>
TT_DEVICE void load_next(Tile (&stages)[kStages], RingCursor<kStages, kBlocks>& cursor,
                         const TensorMap& map, ptx::BoxCorner corner) {
  cursor.wait_until_empty();
  stages[cursor.stage()].template load<kShared ? kBlocks : 1>(map, corner, cursor.full());
  cursor.advance();
}

}  // namespace truetile::kernels::sm90
