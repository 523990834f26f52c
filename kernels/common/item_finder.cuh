// Finds a worker's items, in the queue or in its team's share.
#pragma once

#include "common/paged_item.cuh"
#include "common/paged_shares.cuh"
#include "common/tile_order.hpp"
#include "ptx/copy.cuh"

namespace truetile::kernels {

// Used by a whole warp. It starts as zeros, and may be kept in shared memory between items.
template <PagedTile kTile>
class ItemFinder {
 public:
  // Describes the next item in shared memory, or says there and here that none is left.
  // `before_drawing()` may hold back a draw from the queue.
  TT_DEVICE bool next(const PagedWork& work, Item& item, auto before_drawing) {
    const bool found = work.schedule.in_shares ? next_in_share(work, item)
                                               : next_in_queue(work, item, before_drawing);
    if (!found) item.steps = -1;
    if (!found && work.schedule.in_shares && blockIdx.x == 0)
      work.schedule.totals->merged_rows = shares_.merged_rows(work.schedule);
    started_ = true;
    __syncwarp();
    return found;
  }

  // The first item of a call in shares. It writes nothing but `item`.
  static TT_DEVICE bool first_in_share(const PagedWork& work, Item& item) {
    return ItemFinder{}.next_in_share(work, item);
  }

 private:
  static constexpr int kKeys = kTile.block_keys;

  static TT_DEVICE u32 worker() { return blockIdx.x / kTile.cluster_blocks; }
  static TT_DEVICE u32 workers() { return gridDim.x / kTile.cluster_blocks; }

  TT_DEVICE bool next_in_share(const PagedWork& work, Item& item) {
    const SchedulePagedParams& schedule = work.schedule;
    const u32 team = schedule.team_size.divide(worker());
    const u32 member = worker() - team * schedule.team_size.value;
    const u32 tile = schedule.heads.kv_heads.divide(member);
    if (!started_) shares_.cut(schedule);
#pragma unroll 1
    for (; place_ < schedule.requests; place_ += kWarpThreads, taken_ = 0) {
      PagedShares after = shares_;
      const PagedRequest own = after.next(schedule, place_);
      const u32 lanes = ptx::lanes_where(team - own.first_item < own.splits) & ~taken_;
      if (lanes == 0) {
        shares_ = after;
        continue;
      }
      taken_ |= lanes & -lanes;
      if (ptx::lane() == __ffs(lanes) - 1) item.request = own;
      __syncwarp();
      const PagedRequest& request = item.request;
      describe(work, item, member - tile * schedule.heads.kv_heads.value, tile,
               team - request.first_item, [&](u32 split, u32 blocks) {
                 const u32 start = request.first_share + (split - 1) * request.share;
                 return split == 0 ? 0 : split == request.splits ? blocks : min(start, blocks);
               });
      return true;
    }
    return false;
  }

  // A worker starts on the item with its own number. Single blocks draw the others first come,
  // first served, and clusters, whose blocks must agree, take them in turn.
  TT_DEVICE bool next_in_queue(const PagedWork& work, Item& item, auto before_drawing) {
    PagedTotals* const totals = work.schedule.totals;
    const u32 requests = totals->requests;
    const u32 items = totals->items;
    if (!started_) {
      taken_ = worker();
    } else if (kTile.cluster_blocks > 1 || workers() >= items) {
      taken_ += workers();
    } else {
      before_drawing();
      taken_ = workers() + ptx::uniform(ptx::lane() == 0 ? atomicAdd(&totals->drawn, 1) : 0);
    }
    if (taken_ >= items) return false;
    const u32 decodes = totals->decodes_among(taken_);
    const bool is_decode = totals->decodes_among(taken_ + 1) > decodes;
    const u32 index = is_decode ? totals->first_decode + decodes : taken_ - decodes;
    // The indices of a kind only rise, so the search goes on from its last item's request.
    u32 place = is_decode ? decode_place_ : place_;
    for (int started = kWarpThreads; started == kWarpThreads; place += larger(started - 1, 0)) {
      const PagedRequest& request = work.schedule.sorted[place + ptx::lane()];
      const u32 first_item = request.first_item;
      ptx::prefetch_line(&request);
      started = __popc(ptx::lanes_where(place + ptx::lane() < requests && first_item <= index));
    }
    decode_place_ = is_decode ? place : decode_place_;
    place_ = is_decode ? place_ : place;

    item.request = work.schedule.sorted[place];
    __syncwarp();
    const u32 splits = item.request.splits;
    const auto [_, kv_head, rank] = place_in_request(work, item.request, index, items);
    describe(work, item, kv_head, rank / splits, rank % splits, [&](u32 split, u32 blocks) {
      return split * (blocks / splits) + min(split, blocks % splits);
    });
    return true;
  }

  // Tiles are laid out from the end of these rows, so that only the first can be partial.
  static TT_DEVICE u32 rows_of(const PagedWork& work, const PagedRequest& request) {
    return round_up<u32>(request.band.queries * work.schedule.heads.group.value,
                         smaller(kTile.rows, kWarpgroupRows));
  }

  // An item's KV head, and its rank among that head's splits and tiles. Tiles share a head's keys,
  // so they go in TileOrder. A decode's heads share pages, and change fastest.
  static TT_DEVICE TileIndex place_in_request(const PagedWork& work, const PagedRequest& request,
                                              u32 index, u32 all_items) {
    constexpr int kLevellingWaves = 3;
    const Divisor& kv_heads = work.schedule.heads.kv_heads;
    const u32 tiles = ceil_div<u32>(rows_of(work, request), kTile.rows);
    index -= request.first_item;
    if (tiles == 1 || kv_heads.value == 1) {
      const int rank = kv_heads.divide(index);
      return {.head = static_cast<int>(index - rank * kv_heads.value), .rank = rank};
    }
    const int per_head = tiles * request.splits;
    const u32 items = per_head * kv_heads.value;
    const int grouped = kLevellingWaves * workers() - (all_items - request.first_item - items);
    const u32 group_heads = clamped(grouped / per_head, 1, kv_heads.value);
    return TileOrder{kv_heads.value, static_cast<u32>(per_head), group_heads, items}.at(index);
  }

  // Tiles are counted from the last. Key blocks start on a piece of a page, and a split starts at
  // `first_block(split, blocks)` of them.
  static TT_DEVICE void describe(const PagedWork& work, Item& item, int kv_head, u32 tile,
                                 int split, auto first_block) {
    const Divisor& group = work.schedule.heads.group;
    const Band band = item.request.band;
    const int row = rows_of(work, item.request) - (tile + 1) * kTile.rows;
    const Range keys = band.keys_seen_by_any(tokens_of(group, row, kTile.rows));
    const int start = keys.begin & -work.piece_rows;
    const u32 blocks = keys.empty() ? 0 : ceil_div<u32>(keys.end - start, kKeys);
    const int top = start + first_block(split + 1, blocks) * kKeys;
    const int steps = first_block(split + 1, blocks) - first_block(split, blocks);
    item.keys = keys;
    item.kv_head = kv_head;
    item.row = row;
    item.split = split;
    item.top_key = top - kKeys;
    item.steps = steps;
    if constexpr (kTile.rows / kTile.cluster_blocks > kWarpgroupRows) {
      const int warpgroup = ptx::lane() % 2;
      const Range tokens = tokens_of(group, row + warpgroup * kWarpgroupRows, kWarpgroupRows);
      const Range seen = band.keys_seen_by_any(tokens);
      const Range own = {larger(top - seen.end, 0) / kKeys,
                         smaller(ceil_div(larger(top - seen.begin, 0), kKeys), steps)};
      item.of_warpgroup[warpgroup] = {tokens, seen.empty() || own.empty() ? Range{} : own};
    }
  }

  bool started_;
  u32 place_;  // of the last item's request, or with shares of the 32 requests that it is among
  u32 decode_place_;
  u32 taken_;  // the last item's index, or with shares a bit for each of those that is done
  PagedShares shares_;
};

}  // namespace truetile::kernels
