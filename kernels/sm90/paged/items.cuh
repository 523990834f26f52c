// The items of work of the paged kernel: how one warp finds them, and what it tells the other
// roles.
#pragma once

#include "common/tile_order.hpp"
#include "sm90/paged/config.hpp"
#include "sm90/ring.cuh"

namespace truetile::kernels::sm90 {

// Its key blocks are walked from `top_key` down.
struct Item {
  PagedRequest request;
  Range keys;  // that the tile sees, in any split. The cache may hold anything outside them
  int kv_head;
  int row;  // the first packed one, negative in a partial tile
  int split;
  int top_key;
  int steps;  // negative when no item is left

  // Worked out here, where it holds up no product.
  struct OfWarpgroup {
    Range tokens;
    Range steps;
  } of_warpgroup[PagedConfig::warpgroups];

  TT_DEVICE bool exists() const { return ptx::uniform(steps) >= 0; }
};

struct PackedRow {
  u32 token;
  u32 head;
  bool exists;
};

// An item's rows from `first` on. It is a copy, since reads of the board queue behind the products.
class PackedRows {
 public:
  TT_DEVICE PackedRows(const Item& item, int first, const Divisor& group)
      : first_(first),
        first_head_(item.kv_head * group.value),
        queries_(item.request.band.queries),
        group_(group) {}

  TT_DEVICE PackedRow operator[](int index) const {
    const u32 token = group_.divide(first_ + index);
    return {token, first_head_ + first_ + index - token * group_.value,
            first_ >= 0 && token < queries_};
  }

 private:
  int first_;
  u32 first_head_;
  u32 queries_;
  const Divisor& group_;
};

// Lives in shared memory.
struct ItemBoard {
  static constexpr int kSlots = 4;

  Item slots[kSlots];
  RingBarriers<kSlots> ring;
  ptx::Mbarrier wanted;  // drawing an item only shortly before it is needed keeps the blocks level

  TT_DEVICE void init(int reading_warps) {
    ring.init(reading_warps);
    wanted.init(1);
  }
};

// One warp's place on the board.
class ItemCursor {
 public:
  explicit TT_DEVICE ItemCursor(ItemBoard& board) : board_(board) {}

  TT_DEVICE Item& wait(u32 ahead = 0) const {
    const u32 count = count_ + ahead;
    board_.ring.full[count % ItemBoard::kSlots].wait(count / ItemBoard::kSlots % 2);
    return board_.slots[count % ItemBoard::kSlots];
  }

  TT_DEVICE void release_and_advance() {
    __syncwarp();
    board_.ring.empty[count_++ % ItemBoard::kSlots].arrive(ptx::lane() == 0);
  }

  TT_DEVICE void for_each(auto visit) {
#pragma unroll 1
    for (;; release_and_advance()) {
      Item& item = wait();
      if (!item.exists()) return;
      visit(item);
    }
  }

 private:
  ItemBoard& board_;
  u32 count_ = 0;
};

// The KV head of a request's `index`th item, and its rank among that head's splits and tiles.
// Tiles share a head's keys, so they go in TileOrder. A decode's heads share pages, and change
// fastest.
TT_DEVICE TileIndex place_in_request(const Divisor& kv_heads, u32 index, u32 tiles, u32 splits,
                                     u32 items_from_request) {
  if (tiles == 1) {
    const u32 rank = kv_heads.divide(index);
    return {.head = static_cast<int>(index - rank * kv_heads.value),
            .rank = static_cast<int>(rank)};
  }
  constexpr int kLevellingWaves = 3;
  const u32 per_head = tiles * splits;
  const u32 items = per_head * kv_heads.value;
  const int grouped = kLevellingWaves * gridDim.x - (items_from_request - items);
  const u32 group_heads = clamped(grouped / static_cast<int>(per_head), 1, kv_heads.value);
  return TileOrder{kv_heads.value, per_head, group_heads, items}.at(index);
}

// Splits change faster than tiles, which go from the last. Key blocks start on a piece of a page.
template <int kKeys>
TT_DEVICE Item item_of(const PagedParams& params, const PagedRequest& request, u32 index,
                       u32 items) {
  const auto& [kv_heads, group] = params.heads;
  const auto tokens_of = [&](int first_row, int rows) {
    if (first_row + rows <= 0) return Range{};
    return Range{static_cast<int>(group.divide(larger(first_row, 0))),
                 static_cast<int>(group.divide(first_row + rows - 1) + 1)};
  };
  const u32 splits = request.splits;
  const u32 rows = round_up<u32>(request.band.queries * group.value, kWarpgroupRows);
  const auto [_, kv_head, rank] =
      place_in_request(kv_heads, index - request.first_item, ceil_div<u32>(rows, kPagedTileRows),
                       splits, items - request.first_item);
  Item item = {.request = request,
               .kv_head = kv_head,
               .row = static_cast<int>(rows - (rank / splits + 1) * kPagedTileRows),
               .split = static_cast<int>(rank % splits)};
  item.keys = request.band.keys_seen_by_any(tokens_of(item.row, kPagedTileRows));
  const int start = item.keys.begin & -params.piece_rows;
  const u32 blocks = item.keys.empty() ? 0 : ceil_div<u32>(item.keys.end - start, kKeys);
  const auto first_block = [&](u32 split) -> int {
    return split * (blocks / splits) + min(split, blocks % splits);
  };
  const int top = start + first_block(item.split + 1) * kKeys;
  item.top_key = top - kKeys;
  item.steps = first_block(item.split + 1) - first_block(item.split);
#pragma unroll
  for (int i = 0; i < PagedConfig::warpgroups; ++i) {
    const Range tokens = tokens_of(item.row + i * kWarpgroupRows, kWarpgroupRows);
    const Range keys = request.band.keys_seen_by_any(tokens);
    const Range steps = {larger(top - keys.end, 0) / kKeys,
                         smaller(ceil_div(larger(top - keys.begin, 0), kKeys), item.steps)};
    item.of_warpgroup[i] = {tokens, keys.empty() || steps.empty() ? Range{} : steps};
  }
  return item;
}

// A block starts on the item with its own number, and draws the others first come, first served.
template <int kKeys>
TT_DEVICE void post_items(const PagedParams& params, ItemBoard& board) {
  PagedTotals* const totals = params.results.totals;
  const u32 requests = totals->requests;
  const u32 items = totals->items;
  RingCursor<ItemBoard::kSlots> cursor(board.ring);
  u32 place = 0;
#pragma unroll 1
  for (u32 index = blockIdx.x;;) {
    // Indices only rise, so the search goes on from the last item's request.
    for (int started = kWarpThreads; started == kWarpThreads;) {
      const u32 first_item = params.requests[place + ptx::lane()].first_item;
      ptx::prefetch_line(&params.requests[place + ptx::lane()]);
      started = __popc(
          ptx::lanes_where(place + ptx::lane() < requests && first_item <= index && index < items));
      place += larger(started - 1, 0);
    }
    const Item item = index < items ? item_of<kKeys>(params, params.requests[place], index, items)
                                    : Item{.steps = -1};
    cursor.wait_until_empty();
    if (ptx::lane() == 0) {
      board.slots[cursor.stage()] = item;
      cursor.full().arrive();
    }
    __syncwarp();
    if (index >= items) return;
    board.wanted.wait(cursor.count() % 2);
    cursor.advance();
    index = gridDim.x >= items
                ? items
                : gridDim.x + ptx::uniform(ptx::lane() == 0 ? atomicAdd(&totals->drawn, 1) : 0);
  }
}

}  // namespace truetile::kernels::sm90
