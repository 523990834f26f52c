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

// The job of one warp.
template <PagedTile kTile>
TT_DEVICE void schedule_work_tiles(const PagedBaseParams& params, PagedTileScheduler& scheduler) {
  PipelineState<PagedTileScheduler::kSlots> state(scheduler.pipeline);
  WorkTileFinder<kTile> finder = {};
#pragma unroll 1
  for (bool found = true; found; state.advance()) {
    state.wait_until_empty();
    const bool first = state.count() == 0;
    PagedWorkTile& work = scheduler.slots[first ? 1 : state.stage()];
    found = finder.next(params, work, [&] { scheduler.wanted.wait((state.count() - 1) % 2); });
    first ? scheduler.offer_first(work) : state.full().arrive(ptx::lane() == 0);
    __syncwarp();
  }
}

}  // namespace truetile::kernels::sm90
