// The warp that finds a worker's items, in the queue or in its team's share, and posts them.
#pragma once

#include "common/tile_order.hpp"
#include "sm90/paged/items.cuh"

namespace truetile::kernels::sm90 {

template <PagedTile kTile>
class ItemPoster {
 public:
  TT_DEVICE ItemPoster(const PagedWork& work, ItemBoard& board)
      : work_(work), board_(board), cursor_(board.ring) {}

  TT_DEVICE void run() {
    work_.teams > 0 ? post_share() : post_from_queue();
    cursor_.wait_until_empty();
    board_.slots[cursor_.stage()].steps = -1;
    publish();
  }

 private:
  static constexpr int kKeys = kTile.block_keys;

  static TT_DEVICE u32 worker() { return blockIdx.x / kTile.cluster_blocks; }
  static TT_DEVICE u32 workers() { return gridDim.x / kTile.cluster_blocks; }

  // Of the 32 requests from `first` on, how many at the front are `wanted`.
  TT_DEVICE int count_requests(u32 first, u32 requests, auto wanted) const {
    const PagedRequest& request = work_.requests[first + ptx::lane()];
    ptx::prefetch_line(&request);
    return __popc(ptx::lanes_where(wanted(request) & (first + ptx::lane() < requests)));
  }

  TT_DEVICE void post_share() {
    const u32 requests = work_.shared_requests;
    const u32 team = work_.team_size.divide(worker());
    const u32 member = worker() - team * work_.team_size.value;

    // The search starts where the share would begin if all requests were alike.
    int place = larger(__fdividef(1.0F * team * requests, work_.teams) - kWarpThreads / 2, 0);
    for (;;) {
      const int over = count_requests(place, requests, [&](const PagedRequest& request) {
        return request.first_item + request.splits <= team;
      });
      const bool earlier = over == 0 && place > 0;
      place = earlier ? larger(place - (kWarpThreads - 1), 0) : place + over - over / kWarpThreads;
      if (!earlier && over < kWarpThreads) break;
    }

    const u32 tile = work_.heads.kv_heads.divide(member);
#pragma unroll 1
    for (; place < requests && ptx::uniform(work_.requests[place].first_item) <= team; ++place) {
      Item& item = start_item(place);
      const PagedRequest& request = item.request;
      finish_item(item, member - tile * work_.heads.kv_heads.value, tile, team - request.first_item,
                  [&](u32 split, u32 blocks) {
                    const u32 first = request.first_share + (split - 1) * request.share;
                    return split == 0 ? 0 : split == request.splits ? blocks : min(first, blocks);
                  });
    }
  }

  // A worker starts on the item with its own number. Single blocks draw the others first come,
  // first served, and clusters, whose blocks must agree, take them in turn.
  TT_DEVICE void post_from_queue() {
    PagedTotals* const totals = work_.results.totals;
    const u32 requests = totals->requests;
    const u32 items = totals->items;
    u32 place = 0;
#pragma unroll 1
    for (u32 index = worker();;) {
      // Indices only rise, so the search goes on from the last item's request.
      for (int started = kWarpThreads; started == kWarpThreads; place += larger(started - 1, 0)) {
        started = count_requests(place, requests, [&](const PagedRequest& request) {
          return (request.first_item <= index) & (index < items);
        });
      }
      if (index >= items) return;

      Item& item = start_item(place);
      const u32 splits = item.request.splits;
      const auto [_, kv_head, rank] = place_in_request(item.request, index, items);
      finish_item(item, kv_head, rank / splits, rank % splits, [&](u32 split, u32 blocks) {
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
    return round_up<u32>(request.band.queries * work_.heads.group.value, kWarpgroupRows);
  }

  // An item's KV head, and its rank among that head's splits and tiles. Tiles share a head's keys,
  // so they go in TileOrder. A decode's heads share pages, and change fastest.
  TT_DEVICE TileIndex place_in_request(const PagedRequest& request, u32 index,
                                       u32 all_items) const {
    constexpr int kLevellingWaves = 3;
    const Divisor& kv_heads = work_.heads.kv_heads;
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

  // The request goes to the board a word a lane, and so takes no registers.
  TT_DEVICE Item& start_item(u32 place) {
    const u32 word = ptx::lane() % (sizeof(PagedRequest) / sizeof(u32));
    const u32 value = reinterpret_cast<const u32*>(work_.requests + place)[word];
    cursor_.wait_until_empty();
    Item& item = board_.slots[cursor_.stage()];
    reinterpret_cast<u32*>(&item.request)[word] = value;
    __syncwarp();
    return item;
  }

  // Tiles are counted from the last. Key blocks start on a piece of a page, and a split starts at
  // `first_block(split, blocks)` of them.
  TT_DEVICE void finish_item(Item& item, int kv_head, u32 tile, int split, auto first_block) {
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
    const Divisor& group = work_.heads.group;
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
