// The config and params of each portable attention kernel.
#pragma once

#include "attention/backward_params.hpp"

namespace truetile::kernels::sm80 {

// A warp keeps `strips` times 16 rows, and blocks of columns go past them. With two strips, each
// fragment that it reads from shared memory serves twice as many MMAs. Where a result is too wide
// for its registers, `parts` warps have the same rows and scores, and some of its columns each.
struct Shape {
  int head_dim = 0;
  int value_dim = 0;
  int warps = 4;
  int strips = 1;
  int block_columns = 0;
  int stages = 1;
  int parts = 1;

  constexpr bool operator==(const Shape&) const = default;

  constexpr int threads() const { return warps * kWarpThreads; }
  constexpr int warp_rows() const { return strips * kWarpRows; }
  constexpr int rows() const { return warps / parts * warp_rows(); }
  constexpr int first_row(int warp) const { return warp / parts * warp_rows(); }
  constexpr int first_column(int warp, int dim) const { return warp % parts * (dim / parts); }

  // With `resident_columns` for each row, and a KiB for the rest.
  constexpr int shared_bytes(Element element, int resident_columns) const {
    const int streamed = stages * block_columns * (head_dim + value_dim);
    return bytes_of(element, rows() * resident_columns + streamed) + 1024;
  }
};

struct ForwardConfig {
  Element element = Element::bfloat16;
  Shape shape;
  bool dropout = false;
  bool masked = false;  // it takes a mask and biases

  constexpr bool operator==(const ForwardConfig&) const = default;
  constexpr int shared_bytes() const { return shape.shared_bytes(element, shape.head_dim); }
};

struct BackwardConfig {
  Element element = Element::bfloat16;
  Shape shape;
  bool rows_are_keys = false;
  bool in_two_walks = false;  // one for dV and one for dK, where the two do not fit the registers
  bool fused = false;         // a dKdV kernel that gives dQ too
  bool dropout = false;
  bool masked = false;

  constexpr bool operator==(const BackwardConfig&) const = default;
  constexpr int shared_bytes() const {
    constexpr int kStatisticsBytes = 2048;
    const int ds_bytes = fused ? bytes_of(element, shape.rows() * shape.block_columns) : 0;
    return shape.shared_bytes(element, shape.head_dim + shape.value_dim) + ds_bytes +
           kStatisticsBytes;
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
  Masking masking;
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
  Strided<float> query_sums;  // of a fused kernel, with adjacent rows
  RowTable<Statistic> statistics;
  ScoreParams scores;
  float scale;
  Schedule schedule;
  HeadSplit heads;
  DropoutParams dropout;
  Masking masking;
};

inline constexpr int kBiasSide = 64;
inline constexpr int kBiasThreads = kBiasSide / kWarpRows * kWarpThreads;
inline constexpr int kBiasSharedBytes = 2 * bytes_of(Element::bfloat16, kBiasSide* kBiasSide);

struct BiasGradientConfig {
  Element element = Element::bfloat16;
  bool dropout = false;

  constexpr bool operator==(const BiasGradientConfig&) const = default;
};

struct BiasGradientParams {
  RowPair queries;
  RowPair keys;
  RowTable<Statistic> statistics;
  ScoreParams scores;
  Band band;
  u32 heads_per_kv_head;
  DropoutParams dropout;
  Masking masking;
  BiasGradientOutput output;
};

}  // namespace truetile::kernels::sm80
