// How a kernel finds its tiles, in a dense batch or a packed one.
//
// A kernel keeps a tile of rows and streams blocks of columns past it. Rows are queries and columns
// are keys, or the other way round with a transposed band.
#pragma once

#include "common/band.hpp"
#include "common/tile_order.hpp"

namespace truetile::kernels {

// Row r of a sequence is at (batch, origin + r) in a (batch, rows, heads, columns) tensor.
//
// A packed sequence takes the batch of the sliding view that ends where it does. TMA then clips at
// the sequence's end as in a dense batch, so no neighbour's NaN is read and no row of it
// overwritten.
struct Placement {
  int batch = 0;
  int origin = 0;

  static constexpr Placement packed(Range rows) { return {rows.end, kSlidingRows - rows.size()}; }
};

// A (batch, rows, heads, columns) tensor.
template <class T>
struct Strided {
  T* data;
  i64 batch_stride;
  i64 row_stride;
  i64 head_stride;
  int columns;

  constexpr T* at(int batch, int row, int head) const {
    return data + batch * batch_stride + row * row_stride + head * head_stride;
  }
  constexpr T* of(Placement sequence, int row, int head) const {
    return at(sequence.batch, sequence.origin + row, head);
  }
};

using StridedRows = Strided<u16>;

// One entry for each (batch, head, row), with adjacent rows.
template <class T>
struct RowTable {
  T* data = nullptr;
  i64 batch_stride = 0;
  i64 head_stride = 0;

  constexpr T* of(Placement sequence, int head) const {
    return data + sequence.batch * batch_stride + head * head_stride + sequence.origin;
  }
};

// What forward may write beside its 16-bit output, or in its place. Each is null if not wanted.
struct UnroundedRows {
  Strided<u8> residual;  // see residual.hpp
  Strided<float> out;
};

struct alignas(16) Sequence {
  enum class Kind : int {
    real,
    gap,     // rows outside every sequence, which get zeros
    broken,  // rows of a sequence with bad offsets, which get NaN
  };

  Band band;
  Placement rows;
  Placement columns;
  int index = 0;
  Kind kind = Kind::real;
};

// Packed sequences are sorted by their number of tiles, and each run of equals is a dense batch.
struct SequenceRun {
  TileOrder order;
  u32 first_sequence = 0;
};

struct PackedSchedule {
  static constexpr int kMostRuns = 512;

  u32 tiles;
  SequenceRun runs[kMostRuns];
};

struct Schedule {
  TileOrder order;  // these two describe a dense batch
  Band band;
  const PackedSchedule* packed = nullptr;  // these two are written on the device for a packed one
  const Sequence* sequences = nullptr;
  u32* counter = nullptr;  // zero before and after the launch; null if every tile has a cluster
  u32 part_steps = kPartSteps;

  constexpr u32 tiles() const { return packed != nullptr ? packed->tiles : order.tiles; }
};

// The end of a sequence from which tiles are counted. It is where a causal mask leaves the most
// work, so that the partial tile is the cheapest.
enum class Anchor { first_row, last_row };

constexpr int first_row_of(Anchor anchor, const Band& band, int rank, int tile_rows) {
  return anchor == Anchor::first_row
             ? rank * tile_rows
             : round_up(band.queries, kWarpgroupRows) - (rank + 1) * tile_rows;
}

// Finds tiles by their indices, which must not fall.
struct TileFinder {
  u32 run;
  u32 run_start;

  constexpr TileIndex find(const Schedule& schedule, u32 index, Sequence& sequence) {
    if (schedule.packed == nullptr) {
      const TileIndex tile = schedule.order.at(index);
      sequence = {schedule.band, {tile.batch}, {tile.batch}, tile.batch};
      return tile;
    }
    const SequenceRun* const runs = schedule.packed->runs;
    while (index - run_start >= runs[run].order.tiles) run_start += runs[run++].order.tiles;
    const TileIndex tile = runs[run].order.at(index - run_start);
    sequence = schedule.sequences[runs[run].first_sequence + tile.batch];
    return tile;
  }
};

// Which query heads a scheduled head stands for. In the key passes that is one of `parts` shares
// of a KV head's group.
struct HeadSplit {
  u32 group = 1;  // query heads for each KV head
  u32 parts = 1;

  // A part's result is written as two heads, rounded and what rounding left, so that their sum is
  // as accurate as a whole result.
  constexpr int terms() const { return parts > 1 ? 2 : 1; }

  constexpr int kv_head(u32 part) const { return static_cast<int>(part / parts); }

  constexpr Range query_heads(u32 part) const {
    const u32 first = part / parts * group;
    const u32 share = part % parts;
    return {static_cast<int>(first + share * group / parts),
            static_cast<int>(first + (share + 1) * group / parts)};
  }
};

}  // namespace truetile::kernels
