// The tile schedulers of dense and packed attention. A portable kernel has one CTA for each work
// tile. A Hopper kernel is persistent, and fetches its work tiles from an atomic counter.
#pragma once

#include "core/schedule.hpp"
#include "ptx/grid.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"

namespace truetile::kernels::sm80 {

// Lives in shared memory, which spares registers.
struct DenseTile {
  Sequence sequence;
  Range columns;  // that it sees
  int head;
  int row;
  int blocks;      // of columns, which start at the first that it sees
  int top_column;  // of the last block

  // By all threads. False for a surplus CTA of a packed batch.
  TT_DEVICE bool find(const Schedule& schedule, Anchor anchor, auto shape) {
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (blockIdx.x >= schedule.tiles()) return false;
    if (threadIdx.x == 0) {
      const int rows = shape.rows();
      const TileIndex tile = TileFinder{}.find(schedule, blockIdx.x, sequence);
      head = tile.head;
      row = first_row_of(anchor, sequence.band, tile.rank, rows);
      columns = sequence.band.keys_seen_by_any({row, row + rows});
      blocks = ceil_div<u32>(columns.size(), shape.block_columns);
      top_column = columns.begin + (blocks - 1) * shape.block_columns;
    }
    __syncthreads();
    return true;
  }
};

}  // namespace truetile::kernels::sm80

namespace truetile::kernels::sm90 {

// Hands out tile indices to persistent clusters, first come, first served. Used by one thread of
// each CTA, and kept in shared memory to spare that thread's registers.
//
// A cluster starts on the tile with its own number and fetches once for each tile it works on. That
// makes `tiles` fetches in all, and the last wraps the counter to zero for the next launch.
// `counter` is null when every tile has a cluster of its own.
template <int kClusterSize>
class DynamicScheduler {
  static_assert(kClusterSize <= 2);

 public:
  TT_DEVICE void init() {
    delivered_.init(1);
    collected_.init(1);
    parity_ = 0;
  }

  TT_DEVICE u32 tiles() const { return tiles_; }

  TT_DEVICE u32 first(u32 tiles) {
    tiles_ = tiles;
    return blockIdx.x / kClusterSize;
  }

  // Starts the round trip to the counter, which next() completes.
  TT_DEVICE u32 fetch(u32* counter) const {
    if (counter == nullptr) return tiles_;
    return leads() ? atomicInc(counter, tiles_ - 1) : 0;
  }

  TT_DEVICE u32 next(u32 fetched) {
    return share((kClusterSize == 1 ? gridDim.x : ptx::cluster_count()) + fetched);
  }

  // Gives every CTA of the cluster the index of the first.
  TT_DEVICE u32 share(u32 index) {
    if constexpr (kClusterSize == 1) return index;
    parity_ ^= 1;
    return leads() ? send(index) : receive();
  }

 private:
  static TT_DEVICE bool leads() { return kClusterSize == 1 || ptx::cluster_rank() == 0; }

  // The first CTA of a cluster tells the second which tile it fetched.
  TT_DEVICE u32 send(u32 index) {
    collected_.wait(parity_);
    ptx::send_word(ptx::address_in_cta(ptx::shared_address(&letter_), 1), index,
                   ptx::address_in_cta(delivered_.address(), 1));
    return index;
  }

  TT_DEVICE u32 receive() {
    delivered_.arrive_expecting(sizeof(u32));
    delivered_.wait(parity_ ^ 1);
    const u32 index = letter_;
    if (index < tiles_) collected_.arrive_in_cta(0);
    return index;
  }

  ptx::Mbarrier delivered_;  // used in the second CTA
  ptx::Mbarrier collected_;  // used in the first
  u32 letter_;
  u32 parity_;
  u32 tiles_;
};

// One CTA's part of a tile. The cluster's column blocks are walked from `top_column` down.
struct WorkTile {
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

// Lives in shared memory. One thread describes work tiles in it, and consumers read a description
// for as long as they work on the tile. The producer cannot hand out a tile until all have started
// on the one before, so it never comes round to a slot in use.
template <class Slot, int kClusterSize, int kCtaRows, int kColumns, Anchor kAnchor,
          int kAlignment = 1, int kDimParts = 1>
class TileScheduler {
 public:
  static constexpr u32 kSlots = 4;

  TT_DEVICE void init() {
    dynamic_.init();
    finder_ = {};
  }

  TT_DEVICE Slot& operator[](u32 tile) { return slots_[tile % kSlots]; }

  // Every tile but the first needs a fetch, which may be made ahead of time.
  TT_DEVICE u32 fetch(const Schedule& schedule) const { return dynamic_.fetch(schedule.counter); }

  TT_DEVICE void describe(const Schedule& schedule, u32 tile, u32 fetched) {
    describe(schedule, tile == 0 ? dynamic_.first(schedule.tiles()) : dynamic_.next(fetched),
             (*this)[tile]);
  }

 private:
  static constexpr int kTileRows = kClusterSize * kCtaRows;

  // Column blocks start at the first visible column, unless they must be aligned.
  TT_DEVICE void describe(const Schedule& schedule, u32 index, WorkTile& work) {
    if (index >= dynamic_.tiles()) {
      work.steps = -1;
      return;
    }
    const TileIndex tile = finder_.find(schedule, index, work.sequence);
    const Band& band = work.sequence.band;
    const int first_row = first_row_of(kAnchor, band, tile.rank, kTileRows);
    Range columns = band.keys_seen_by_any({first_row, first_row + kTileRows});
    if (kAlignment > 1 && !columns.empty()) columns.begin &= -kAlignment;
    work.head = tile.head;
    work.row = first_row + (kClusterSize == 1 ? 0 : ptx::cluster_rank()) * kCtaRows;
    work.steps = ceil_div<u32>(columns.size(), kColumns);
    work.top_column = columns.begin + (work.steps - 1) * kColumns;
  }

  Slot slots_[kSlots];
  DynamicScheduler<kClusterSize * kDimParts> dynamic_;
  TileFinder finder_;
};

// Describing a tile under a mask takes a chain of reads from L2, which would hold up the producer.
// So a spare thread, the scout, describes each tile while the producer loads the one before.
class TileScout {
 public:
  TT_DEVICE void init() {
    asked_.init(1);
    described_.init(1);
  }

  // By the scout. `describe(tile)` returns the description, and `prefetch` gets one with steps.
  TT_DEVICE void run(auto describe, auto prefetch) {
#pragma unroll 1
    for (u32 tile = 0;; ++tile) {
      asked_.wait(~tile & 1);
      const WorkTile& work = describe(tile);
      if (work.steps < 0) return described_.arrive();
      described_.arrive();
      if (work.steps > 0) prefetch(work);
    }
  }

  // By the producer, which asks for the next tile once in each tile.
  TT_DEVICE void wait_for(u32 tile) { described_.wait(tile & 1); }
  TT_DEVICE void ask_if(bool condition) { asked_.arrive(condition); }

 private:
  ptx::Mbarrier asked_;
  ptx::Mbarrier described_;
};

}  // namespace truetile::kernels::sm90
