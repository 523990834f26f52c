// The warp that finds a worker's items, in the queue or in its team's share, and posts them.
#pragma once

#include "common/paged_shares.cuh"
#include "common/tile_order.hpp"
#include "sm90/paged/items.cuh"

namespace truetile::kernels::sm90 {

template <PagedTile kTile>
class ItemPoster {
 public:
  TT_DEVICE ItemPoster(const PagedWork& work, ItemBoard& board)
      : work_(work), board_(board), cursor_(board.ring) {}

  TT_DEVICE void run() {
    work_.schedule.in_shares ? post_share() : post_from_queue();
    free_slot().steps = -1;
    publish();
  }

 private:
  static constexpr int kKeys = kTile.block_keys;

  static TT_DEVICE u32 worker() { return blockIdx.x / kTile.cluster_blocks; }
  static TT_DEVICE u32 workers() { return gridDim.x / kTile.cluster_blocks; }

  TT_DEVICE void post_share() {
    const SchedulePagedParams& schedule = work_.schedule;
    const u32 team = schedule.team_size.divide(worker());
    const u32 member = worker() - team * schedule.team_size.value;
    const u32 tile = schedule.heads.kv_heads.divide(member);
    PagedShares shares(schedule);
#pragma unroll 1
    for (int first = 0; first < schedule.requests; first += kWarpThreads) {
      const PagedRequest own = shares.next(first);
#pragma unroll 1
      for (u32 lanes = ptx::lanes_where(team - own.first_item < own.splits); lanes != 0;
           lanes &= lanes - 1) {
        Item& item = free_slot();
        if (ptx::lane() == __ffs(lanes) - 1) item.request = own;
        __syncwarp();
        const PagedRequest& request = item.request;
        post(item, member - tile * schedule.heads.kv_heads.value, tile, team - request.first_item,
             [&](u32 split, u32 blocks) {
               const u32 start = request.first_share + (split - 1) * request.share;
               return split == 0 ? 0 : split == request.splits ? blocks : min(start, blocks);
             });
      }
    }
    if (blockIdx.x == 0) schedule.totals->merged_rows = shares.merged_rows();
  }

  // A worker starts on the item with its own number. Single blocks draw the others first come,
  // first served, and clusters, whose blocks must agree, take them in turn.
  TT_DEVICE void post_from_queue() {
    PagedTotals* const totals = work_.schedule.totals;
    const u32 requests = totals->requests;
    const u32 items = totals->items;
    u32 place = 0;
#pragma unroll 1
    for (u32 index = worker();;) {
      // Indices only rise, so the search goes on from the last item's request.
      for (int started = kWarpThreads; started == kWarpThreads; place += larger(started - 1, 0)) {
        const PagedRequest& request = work_.schedule.sorted[place + ptx::lane()];
        const u32 first_item = request.first_item;
        ptx::prefetch_line(&request);
        started = __popc(ptx::lanes_where(place + ptx::lane() < requests && first_item <= index &&
                                          index < items));
      }
      if (index >= items) return;

      Item& item = free_slot();
      item.request = work_.schedule.sorted[place];
      __syncwarp();
      const u32 splits = item.request.splits;
      const auto [_, kv_head, rank] = place_in_request(item.request, index, items);
      post(item, kv_head, rank / splits, rank % splits, [&](u32 split, u32 blocks) {
        return split * (blocks / splits) + min(split, blocks % splits);
      });

      if (kTile.cluster_blocks > 1 || workers() >= items) {
        index += workers();
      } else {
        board_.wanted.wait((cursor_.count() - 1) % 2);
        index = workers() + ptx::uniform(ptx::lane() == 0 ? atomicAdd(&totals->drawn, 1) : 0);
      }
    }
  }

  // Tiles are laid out from the end of these rows, so that only the first can be partial.
  TT_DEVICE u32 rows_of(const PagedRequest& request) const {
    return round_up<u32>(request.band.queries * work_.schedule.heads.group.value, kWarpgroupRows);
  }

  // An item's KV head, and its rank among that head's splits and tiles. Tiles share a head's keys,
  // so they go in TileOrder. A decode's heads share pages, and change fastest.
  TT_DEVICE TileIndex place_in_request(const PagedRequest& request, u32 index,
                                       u32 all_items) const {
    constexpr int kLevellingWaves = 3;
    const Divisor& kv_heads = work_.schedule.heads.kv_heads;
    const u32 tiles = ceil_div<u32>(rows_of(request), kTile.rows);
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

  TT_DEVICE Item& free_slot() const {
    cursor_.wait_until_empty();
    return board_.slots[cursor_.stage()];
  }

  // Tiles are counted from the last. Key blocks start on a piece of a page, and a split starts at
  // `first_block(split, blocks)` of them.
  TT_DEVICE void post(Item& item, int kv_head, u32 tile, int split, auto first_block) {
    const Band band = item.request.band;
    const int row = rows_of(item.request) - (tile + 1) * kTile.rows;
    const Range keys = band.keys_seen_by_any(tokens_of(row, kTile.rows));
    const int start = keys.begin & -work_.piece_rows;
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
      const Range tokens = tokens_of(row + warpgroup * kWarpgroupRows, kWarpgroupRows);
      const Range seen = band.keys_seen_by_any(tokens);
      const Range own = {larger(top - seen.end, 0) / kKeys,
                         smaller(ceil_div(larger(top - seen.begin, 0), kKeys), steps)};
      item.of_warpgroup[warpgroup] = {tokens, seen.empty() || own.empty() ? Range{} : own};
    }
    publish();
  }

  TT_DEVICE Range tokens_of(int first_row, int rows) const {
    if (first_row + rows <= 0) return {};
    const Divisor& group = work_.schedule.heads.group;
    return {static_cast<int>(group.divide(larger(first_row, 0))),
            static_cast<int>(group.divide(first_row + rows - 1) + 1)};
  }

  TT_DEVICE void publish() {
    __syncwarp();
    cursor_.full().arrive(ptx::lane() == 0);
    cursor_.advance();
  }

  const PagedWork& work_;
  ItemBoard& board_;
  RingCursor<ItemBoard::kSlots> cursor_;
};

}  // namespace truetile::kernels::sm90
