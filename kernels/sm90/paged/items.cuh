// The items of work on a paged cache, as one warp posts them for the other roles of its block.
#pragma once

#include "common/item_finder.cuh"
#include "sm90/ring.cuh"

namespace truetile::kernels::sm90 {

// Lives in shared memory.
struct ItemBoard {
  static constexpr int kSlots = 4;

  Item slots[kSlots];
  Item guess;  // see head_start.cuh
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

// The job of one warp.
template <PagedTile kTile>
TT_DEVICE void post_items(const PagedWork& work, ItemBoard& board) {
  RingCursor<ItemBoard::kSlots> cursor(board.ring);
  ItemFinder<kTile> finder = {};
#pragma unroll 1
  for (bool found = true; found; cursor.advance()) {
    cursor.wait_until_empty();
    found = finder.next(work, board.slots[cursor.stage()],
                        [&] { board.wanted.wait((cursor.count() - 1) % 2); });
    cursor.full().arrive(ptx::lane() == 0);
    __syncwarp();
  }
}

}  // namespace truetile::kernels::sm90
