// An item of work on a paged cache, and its packed rows.
#pragma once

#include "common/paged_work.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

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

// Those of `rows` packed rows, whether or not they exist.
TT_DEVICE Range tokens_of(const Divisor& group, int first_row, int rows) {
  if (first_row + rows <= 0) return {};
  return {static_cast<int>(group.divide(larger(first_row, 0))),
          static_cast<int>(group.divide(first_row + rows - 1) + 1)};
}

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

}  // namespace truetile::kernels
