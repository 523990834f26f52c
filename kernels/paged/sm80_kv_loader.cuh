// A block's items of work on a paged cache, and the copies of their keys.
#pragma once

#include "core/sm80_tile.cuh"
#include "paged/tile_scheduler.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels::sm80 {

// Lives in shared memory. The first warp finds each item while the others wait.
template <PagedTile kTile>
class PagedItems {
 public:
  TT_DEVICE void for_each(const PagedBaseParams& work, auto visit) {
    const bool finds = ptx::uniform(threadIdx.x / kWarpThreads) == 0;
    if (finds) finder_ = {};
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
#pragma unroll 1
    for (;;) {
      __syncthreads();
      if (finds) {
        ItemFinder<kTile> finder = finder_;
        finder.next(work, item_, [] {});
        finder_ = finder;
      }
      __syncthreads();
      if (!item_.exists()) return;
      visit(item_);
    }
  }

 private:
  Item item_;
  ItemFinder<kTile> finder_;
};

// Starts to copy the block at `first_key`. A page id outside the pool marks the item as broken.
template <class Copy>
TT_DEVICE void copy_paged(auto& tile, const PagedBaseParams& work, const CacheSide& side,
                          int columns, Item& item, int first_key) {
  const u8* const entries = work.entries + item.request.index * work.entry_strides[0];
  const u8* const head = side.data + item.kv_head * side.head_bytes;
  const int last_key = item.keys.end - 1;
  bool in_pool = true;
  Copy::start(tile, columns, [&](int row) {
    const u32 key = min(first_key + row, last_key);
    const u32 page = work.page_size.divide(key);
    const auto* const entry = reinterpret_cast<const u32*>(entries + page * work.entry_strides[1]);
    const u32 id = __ldg(entry);
    in_pool &= id < work.pages && !(work.wide_entries && __ldg(entry + 1) != 0);
    return SourceRow{
        head + id * side.page_bytes + (key - page * work.page_size.value) * side.slot_bytes,
        in_pool && first_key + row <= last_key};
  });
  if (!in_pool) item.request.kind = Sequence::Kind::broken;
}

}  // namespace truetile::kernels::sm80
