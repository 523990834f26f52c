// How a CTA of the portable paged and MLA kernels gets its work tiles, and copies their keys.
#pragma once

#include "core/sm80_tile.cuh"
#include "paged/tile_scheduler.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels::sm80 {

// Lives in shared memory. The first warp finds each work tile while the others wait.
template <PagedTile kTile>
class PagedTileScheduler {
 public:
  template <bool kMayFind = true>
  TT_DEVICE void for_each(const PagedBaseParams& params, auto visit) {
    const auto finds = [] {
      return kMayFind && ptx::uniform(ptx::fresh_thread() / kWarpThreads) == 0;
    };
    if (finds()) finder_ = {};
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
#pragma unroll 1
    for (;;) {
      __syncthreads();
      if (finds()) {
        WorkTileFinder<kTile> finder = finder_;
        finder.next(params, work_, [] {});
        finder_ = finder;
      }
      __syncthreads();
      if (!work_.exists()) return;
      visit(work_);
    }
  }

 private:
  PagedWorkTile work_;
  WorkTileFinder<kTile> finder_;
};

// Starts to copy the block at `first_key`. A page id outside the pool marks the work tile as
// broken.
template <class Copy>
TT_DEVICE void copy_paged(auto& tile, const PagedBaseParams& params, const CacheSide& side,
                          int columns, PagedWorkTile& work, int first_key) {
  const u8* const entries = params.entries + work.request.index * params.entry_strides[0];
  const u8* const head =
      side.data + work.kv_head * side.head_bytes + work.request.first_slot * side.slot_bytes;
  const int last_key = work.keys.end - 1;
  bool in_pool = true;
  Copy::start(tile, columns, [&](int row) {
    const PageSlot at = look_up(params, entries, min(first_key + row, last_key));
    in_pool &= at.in_pool;
    return SourceRow{head + at.id * side.page_bytes + at.slot * side.slot_bytes,
                     in_pool && first_key + row <= last_key};
  });
  if (!in_pool) work.request.kind = Sequence::Kind::broken;
}

}  // namespace truetile::kernels::sm80
