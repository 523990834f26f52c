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
};

}  // namespace truetile::kernels
