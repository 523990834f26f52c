// What the host and backward_helpers.cuh agree on.
#pragma once

#include "attention/statistics.hpp"
#include "core/types.hpp"

namespace truetile::kernels {

inline constexpr int kRowLanes = 8;  // threads that share a row, 16 bytes each at a time
inline constexpr int kRowsPerBlock = 32;
inline constexpr int kRowBlockThreads = kRowLanes * kRowsPerBlock;
inline constexpr int kSinkThreads = 1024;

// A block takes adjacent rows of one head, and adjacent blocks take adjacent heads.
struct RowGrid {
  int rows;
  u32 heads;
  int columns;
  Element element;

  constexpr u32 blocks_per_head() const { return ceil_div(rows, kRowsPerBlock); }
};

// A tensor whose rows start on 16-byte boundaries.
template <class T>
struct Rows {
  T* data;
  i64 batch_stride;
  i64 row_stride;
  i64 head_stride;
};

struct PrepareParams {
  RowGrid grid;
  Rows<const u16> out;      // null if it is float32
  Rows<const u8> residual;  // null if there is none
  Rows<const float> float_out;
  Rows<const u16> dout;
  Rows<const float> dlse;  // null if none arrives
  const float* lse;        // these two are (batch, heads, rows), contiguous
  Statistic* statistics;
  Rows<float> query_sums;  // null unless the fused pass follows
  int sum_columns;
  u32* counter;  // the query pass's
};

struct RoundSumsParams {
  RowGrid grid;
  Rows<const float> sums;
  Rows<u16> result;
  float scale;
  bool in_quads;  // the order of the sums: see statistics.hpp
};

struct AddPartsParams {
  RowGrid grid;
  Rows<const u16> parts;  // `count` adjacent heads for each of the result's
  Rows<u16> result;
  int count;
};

struct SinkGradientParams {
  HeadTable sinks;
  const Statistic* statistics;
  float* result;
  i64 batch;
  int rows;
};

}  // namespace truetile::kernels
