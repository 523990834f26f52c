// Hopper's tile scheduler for dense and packed attention, whose work tiles go through a pipeline
// here, because the roles that read them can be several tiles apart.
#pragma once

#include "core/sm100_pipeline.cuh"
#include "core/tile_scheduler.cuh"

namespace truetile::kernels::sm100 {

using sm90::WorkTile;

template <int kClusterSize, int kCtaRows, int kColumns, Anchor kAnchor>
struct TileScheduler : sm90::TileScheduler<WorkTile, kClusterSize, kCtaRows, kColumns, kAnchor> {
  Pipeline<TileScheduler::kSlots> pipeline;

  TT_DEVICE void init_for(int reading_warps) {
    this->init();
    pipeline.init(reading_warps);
  }

  // By the one thread that loads, which `visit`s each work tile as it hands it out.
  TT_DEVICE void lead(const Schedule& schedule, auto visit) {
#pragma unroll 1
    for (PipelineState<TileScheduler::kSlots> state(pipeline);; state.advance()) {
      const u32 tile = state.count();
      state.wait_until_empty();
      this->describe(schedule, tile, tile > 0 ? this->fetch(schedule) : 0);
      state.full().arrive();
      const WorkTile& work = (*this)[tile];
      if (work.steps < 0) return;
      if (work.steps > 0) visit(work);
    }
  }
};

}  // namespace truetile::kernels::sm100
