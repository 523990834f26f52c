// How the roles of a warp-specialised kernel on a paged cache get their work tiles.
#pragma once

#include "core/sm90_pipeline.cuh"
#include "paged/tile_scheduler.cuh"

namespace truetile::kernels::sm90 {

// The work tiles that one warp finds for the other roles of its CTA. Lives in shared memory.
struct PagedTileScheduler {
  static constexpr int kSlots = 4;

  PagedWorkTile slots[kSlots];
  PagedWorkTile guess;  // see guess_first_work_tile()
  Pipeline<kSlots> pipeline;
  ptx::Mbarrier wanted;  // fetching a work tile late keeps the CTAs level
  u32 first_is_taken;

  TT_DEVICE PagedWorkTile& operator[](u32 tile) { return slots[tile % kSlots]; }

  TT_DEVICE void init(int reading_warps) {
    pipeline.init(reading_warps);
    wanted.init(1);
    first_is_taken = 0;
  }

  // Two warps may find the first work tile. The quicker one hands it out.
  TT_DEVICE void offer_first(const PagedWorkTile& work) {
    static_assert(sizeof(work) == kWarpThreads * sizeof(u32));
    __syncwarp();
    if (ptx::any_lane(ptx::lane() == 0 && atomicExch(&first_is_taken, 1) == 0)) {
      reinterpret_cast<u32*>(slots)[ptx::lane()] = reinterpret_cast<const u32*>(&work)[ptx::lane()];
      __syncwarp();
      pipeline.full[0].arrive(ptx::lane() == 0);
    }
  }
};

// Hands out the `count`th work tile, by a whole warp. False if it says that none is left.
template <PagedTile kTile>
TT_DEVICE bool schedule_work_tile(const PagedBaseParams& params, PagedTileScheduler& scheduler,
                                  WorkTileFinder<kTile>& finder, u32 count, auto before_fetch) {
  const u32 slot = count % scheduler.kSlots;
  scheduler.pipeline.empty[slot].wait(~(count / scheduler.kSlots) & 1);
  PagedWorkTile& work = scheduler.slots[count == 0 ? 1 : slot];
  const bool found = finder.next(params, work, before_fetch);
  count == 0 ? scheduler.offer_first(work) : scheduler.pipeline.full[slot].arrive(ptx::lane() == 0);
  __syncwarp();
  return found;
}

// The job of one warp.
template <PagedTile kTile>
TT_DEVICE void schedule_work_tiles(const PagedBaseParams& params, PagedTileScheduler& scheduler) {
  WorkTileFinder<kTile> finder = {};
#pragma unroll 1
  for (u32 count = 0; schedule_work_tile(params, scheduler, finder, count,
                                         [&] { scheduler.wanted.wait((count - 1) % 2); });)
    ++count;
}

}  // namespace truetile::kernels::sm90
