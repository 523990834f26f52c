// A grouped GEMM multiplies each expert's rows by that expert's weights. Only the device knows
// which rows those are, so a small kernel (experts/route.cuh) first cuts them into a table of
// blocks. A GEMM kernel takes its tiles from that table, and is otherwise the dense one.
#pragma once

#include "core/schedule.hpp"

namespace truetile::kernels {

// In place of an expert: rows that get zeros, and rows that get NaN.
inline constexpr int kNoExpert = -1;
inline constexpr int kBadExpert = -2;

// An expert's rows go into as few blocks as `height` allows, which differ by at most a `granule`.
// So 260 rows cost as much as 288, and not 512. Without a height, each expert has one block.
struct BlockShape {
  int height = 0;
  int granule = 1;

  constexpr bool operator==(const BlockShape&) const = default;
};

// Part `index` of `count`.
constexpr Range even_part(Range rows, int granule, int index, int count) {
  const auto granules = static_cast<u64>(ceil_div(rows.size(), granule));
  const auto start = [&](u64 part) {
    return min(rows.begin + static_cast<int>(part * granules / count) * granule, rows.end);
  };
  return {start(index), start(index + 1)};
}

// Up to about so many of an expert's rows are walked together, to share its weights in the L2
// cache.
inline constexpr int kRowsInRun = 2304;

// It describes its whole run, so that one load finds any tile.
struct alignas(16) RowBlock {
  int expert;
  Range run;
  u16 run_blocks;
  u16 place;  // in the run
};

// The blocks follow it in memory.
struct alignas(16) BlockTable {
  u32 count;
  u64 drawn;  // tiles from the front, and in the upper half from the back; it serves one GEMM

  RowBlock* blocks() { return reinterpret_cast<RowBlock*>(this + 1); }
};

// Makes one output of two features: gate * sigmoid(linear gate + cubic gate^3) * (up + offset).
struct Gating {
  int stride = 0;  // from a gate to the next: 1, 2 if they are interleaved, or 0 for no gating
  float linear = 1;
  float cubic = 0;
  float limit = __builtin_bit_cast(float, 0x7f800000);  // of the gate, and of up's magnitude
  float offset = 0;

  constexpr bool exists() const { return stride > 0; }
  constexpr bool in_halves() const { return stride == 1; }
  constexpr int up_distance(int features) const { return in_halves() ? features / 2 : 1; }

  // A gated kernel takes `run` gates and then their ups, so that one thread has both. This is the
  // feature at a `place` in that order, or `features` if there is none.
  constexpr int feature_at(int place, int run, int features) const {
    if (!exists()) return place;
    const int output = place / (2 * run) * run + place % run;
    return 2 * output < features ? output * stride + place / run % 2 * up_distance(features)
                                 : features;
  }

  // The comparisons keep NaN.
  constexpr float apply(float gate, float up, auto sigmoid) const {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(gate * (cubic * gate * gate + linear)) * (up + offset);
  }
};

struct GroupTile {
  int expert;
  int feature_tile;
  Range tokens;  // rows of the result
  Range depth;   // the rows that a weight gradient sums over
};

struct Groups {
  BlockTable* table = nullptr;
  BlockShape shape = {};
  int feature_tiles = 0;

  // The result of a weight gradient is one matrix after another, each of so many rows and tiles.
  int matrix_rows = 0;
  int matrix_tiles = 1;

  const int* sources = nullptr;  // of each row among the activations; null if it is that row
  i64 scale_stride = 0;          // in bytes, from one expert's scales to the next's
  i64 factor_stride = 0;         // the same for global scales, in floats
  Gating gating = {};

  constexpr u32 block_tiles() const { return feature_tiles * matrix_tiles; }
  constexpr int source_of(int row) const { return sources != nullptr ? sources[row] : row; }

  constexpr GroupTile tile_of(u32 tile, RowBlock block) const {
    const u32 index = tile / block_tiles();
    const int rest = static_cast<int>(tile - (index - block.place) * block_tiles());
    if (matrix_rows == 0) {
      return {block.expert, rest / block.run_blocks,
              even_part(block.run, shape.granule, rest % block.run_blocks, block.run_blocks)};
    }
    const int start = static_cast<int>(index) * matrix_rows;
    const int first = start + rest % matrix_tiles * shape.height;
    return {block.expert,
            rest / matrix_tiles,
            {first, min(first + shape.height, start + matrix_rows)},
            block.run};
  }
};

}  // namespace truetile::kernels
