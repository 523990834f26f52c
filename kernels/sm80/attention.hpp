// What the host and the portable attention kernels agree on.
#pragma once

#include "common/dropout.hpp"
#include "common/paged_work.hpp"
#include "common/schedule.hpp"
#include "common/statistics.hpp"

namespace truetile::kernels::sm80 {

// A warp keeps `strips` times 16 rows, and blocks of columns go past them. With two strips, each
// fragment that it reads from shared memory serves twice as many products.
struct Shape {
  int head_dim = 0;
  int value_dim = 0;
  int warps = 4;
  int strips = 1;
  int block_columns = 0;
  int stages = 1;

  constexpr bool operator==(const Shape&) const = default;

  constexpr int threads() const { return warps * kWarpThreads; }
  constexpr int warp_rows() const { return strips * kWarpRows; }
  constexpr int rows() const { return warps * warp_rows(); }

  // With `resident_columns` for each row, and a KiB for the rest.
  constexpr int shared_bytes(int resident_columns) const {
    const int streamed = stages * block_columns * (head_dim + value_dim);
    return (rows() * resident_columns + streamed) * kElementBytes + 1024;
  }
};

struct ForwardConfig {
  Element element = Element::bfloat16;
  Shape shape;
  bool dropout = false;

  constexpr bool operator==(const ForwardConfig&) const = default;
  constexpr int shared_bytes() const { return shape.shared_bytes(shape.head_dim); }
};

struct PagedConfig {
  ForwardConfig forward;
  bool fp8 = false;

  constexpr bool operator==(const PagedConfig&) const = default;
  constexpr PagedTile tile() const { return {forward.shape.rows(), forward.shape.block_columns}; }
};

struct BackwardConfig {
  Element element = Element::bfloat16;
  Shape shape;
  bool rows_are_keys = false;
  bool in_two_walks = false;  // one for dV and one for dK, where the two do not fit the registers
  bool fused = false;         // a key pass that gives dQ too
  bool dropout = false;

  constexpr bool operator==(const BackwardConfig&) const = default;
  constexpr int shared_bytes() const {
    constexpr int kStatisticsBytes = 2048;
    const int ds_bytes = fused ? shape.rows() * shape.block_columns * kElementBytes : 0;
    return shape.shared_bytes(shape.head_dim + shape.value_dim) + ds_bytes + kStatisticsBytes;
  }
};

struct MlaConfig {
  static constexpr int block_keys = 32;
  static constexpr int strip_warps = 4;

  Element element = Element::bfloat16;
  bool fp8 = false;
  int strips = 1;  // of 16 rows

  constexpr bool operator==(const MlaConfig&) const = default;
  constexpr PagedTile tile() const { return {strips * kWarpRows, block_keys}; }
  constexpr int threads() const { return strips * strip_warps * kWarpThreads; }
  constexpr int shared_bytes() const {
    return 2 * block_keys * kMlaKeyColumns * kElementBytes +
           strips * strip_warps * kWarpRows * block_keys * static_cast<int>(sizeof(float)) + 1024;
  }
};

struct ForwardParams {
  StridedRows q;
  StridedRows k;
  StridedRows v;
  StridedRows out;
  UnroundedRows unrounded;
  RowTable<float> lse;  // null if not wanted
  HeadTable sinks;
  ScoreParams scores;
  Schedule schedule;
  u32 heads_per_kv_head;
  DropoutParams dropout;
};

// In each pair, one tensor is head_dim wide (Q or K) and the other value_dim wide (dO or V).
struct RowPair {
  StridedRows head;
  StridedRows value;
};

struct BackwardParams {
  RowPair resident;
  RowPair streamed;
  RowPair gradients;          // of the resident rows, of which dO has none
  Strided<float> query_sums;  // of a fused pass, with adjacent rows
  RowTable<const Statistic> statistics;
  ScoreParams scores;
  float scale;
  Schedule schedule;
  HeadSplit heads;
  DropoutParams dropout;
};

}  // namespace truetile::kernels::sm80
