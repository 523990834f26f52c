// The items of work on a paged cache, as one warp posts them for the other roles of its block.
#pragma once

#include "sm90/paged/work.hpp"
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

  // Where a block has 128 rows. It is worked out here, where it holds up no product.
  struct OfWarpgroup {
    Range tokens;
    Range steps;
  } of_warpgroup[2];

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
    __syncwarp();  // or ptxas may take the loop for divergent, and give up its uniform registers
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

}  // namespace truetile::kernels::sm90
