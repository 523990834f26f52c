// The tiles of a persistent kernel: how the producer finds them, and what it tells the consumers.
#pragma once

#include "common/schedule.hpp"
#include "ptx/tma.cuh"
#include "sm90/tile_queue.cuh"

namespace truetile::kernels::sm90 {

// One block's part of a tile. The cluster's column blocks are walked from `top_column` down.
struct Work {
  Sequence sequence;
  int head;
  int row;
  int top_column;
  int steps;  // negative when no tile is left

  TT_DEVICE bool exists() const { return ptx::uniform(steps) >= 0; }

  TT_DEVICE ptx::BoxCorner row_corner(int row, int head) const {
    return {.row = sequence.rows.origin + row, .head = head, .batch = sequence.rows.batch};
  }

  TT_DEVICE ptx::BoxCorner column_corner(int column, int head) const {
    return {.row = sequence.columns.origin + column, .head = head, .batch = sequence.columns.batch};
  }

  // The steps of the walk whose columns these rows can see.
  template <int kColumns>
  TT_DEVICE Range steps_seen_by(Range rows) const {
    const Range columns = sequence.band.keys_seen_by_any(rows);
    const u32 top = top_column + kColumns;
    const int begin = columns.empty() ? 0 : (top - columns.end) / kColumns;
    const int end = columns.empty() ? 0 : ceil_div<u32>(top - columns.begin, kColumns);
    return {ptx::uniform(begin), ptx::uniform(end)};
  }
};

// Lives in shared memory. One thread describes tiles on it, and consumers read a description for as
// long as they work on the tile. The producer cannot hand out a tile until all have started on the
// one before, so it never comes round to a slot in use.
template <class Slot, int kBlocks, int kBlockRows, int kColumns, Anchor kAnchor>
class WorkBoard {
 public:
  TT_DEVICE void init() {
    queue_.init();
    finder_ = {};
  }

  TT_DEVICE Slot& operator[](u32 tile) { return slots_[tile % kSlots]; }

  // Every tile but the first needs a draw, which may be made ahead of time.
  TT_DEVICE u32 draw(const Schedule& schedule) const { return queue_.draw(schedule.counter); }

  TT_DEVICE void describe(const Schedule& schedule, u32 tile, u32 drawn) {
    describe(schedule, tile == 0 ? queue_.first(schedule.tiles()) : queue_.next(drawn),
             (*this)[tile]);
  }

 private:
  static constexpr u32 kSlots = 4;
  static constexpr int kTileRows = kBlocks * kBlockRows;

  // Column blocks start at the first visible column, so none is wasted on alignment.
  TT_DEVICE void describe(const Schedule& schedule, u32 index, Work& work) {
    if (index >= queue_.tiles()) {
      work.steps = -1;
      return;
    }
    const TileIndex tile = finder_.find(schedule, index, work.sequence);
    const Band& band = work.sequence.band;
    const int first_row = first_row_of(kAnchor, band, tile.rank, kTileRows);
    const Range columns = band.keys_seen_by_any({first_row, first_row + kTileRows});
    work.head = tile.head;
    work.row = first_row + (kBlocks == 1 ? 0 : ptx::cluster_rank()) * kBlockRows;
    work.steps = ceil_div<u32>(columns.size(), kColumns);
    work.top_column = columns.begin + (work.steps - 1) * kColumns;
  }

  Slot slots_[kSlots];
  TileQueue<kBlocks> queue_;
  TileFinder finder_;
};

}  // namespace truetile::kernels::sm90
