// A short call spends a quarter of its time getting started, and memory idles as the kernel before
// it winds down. So while that may still be running, a warp guesses the block's first keys from the
// lengths and the table as they are, and has them fetched into L2. A wrong guess costs only time.
#pragma once

#include "common/item_finder.cuh"
#include "ptx/copy.cuh"

namespace truetile::kernels::sm90 {

TT_DEVICE void prefetch_row(const u8* row, int bytes) {
  constexpr int kLineBytes = 128;
  for (int byte = 0; byte < bytes; byte += kLineBytes) ptx::prefetch_to_l2(row + byte);
}

// By a whole warp. `guess` is shared memory of its own.
template <PagedTile kTile, int kKeys>
TT_DEVICE void prefetch_first_keys(const PagedWork& work, Item& guess, const auto&... sides) {
  if (!work.schedule.in_shares || !ItemFinder<kTile>::first_in_share(work, guess)) return;
  __syncwarp();
  const int end = guess.top_key + kTile.block_keys;
  const Range keys = {
      larger(guess.keys.begin, end - smaller(kKeys, guess.steps * kTile.block_keys)),
      smaller(guess.keys.end, end)};
  const u8* const entries = work.entries + guess.request.index * work.entry_strides[0];
  const int first = kTile.cluster_blocks > 1 ? ptx::cluster_rank() * kWarpThreads : 0;
  constexpr int kStride = kTile.cluster_blocks * kWarpThreads;
  u32 ids[kKeys / kStride];
#pragma unroll
  for (int i = 0; i < kKeys / kStride; ++i) {
    const int key = keys.end - 1 - first - i * kStride - ptx::lane();
    const auto* const entry =
        entries + work.page_size.divide(larger(key, 0)) * work.entry_strides[1];
    ids[i] = key >= keys.begin ? *reinterpret_cast<const u32*>(entry) : work.pages;
  }
#pragma unroll
  for (int i = 0; i < kKeys / kStride; ++i) {
    const int key = keys.end - 1 - first - i * kStride - ptx::lane();
    if (ids[i] >= work.pages) continue;
    const u32 slot = key - work.page_size.divide(key) * work.page_size.value;
    (prefetch_row(sides.data + ids[i] * sides.page_bytes + slot * sides.slot_bytes +
                      guess.kv_head * sides.head_bytes,
                  sides.row_bytes),
     ...);
  }
  __syncwarp();
}

}  // namespace truetile::kernels::sm90
