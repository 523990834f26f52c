// What the host and the backward kernels of every family agree on.
#pragma once

#include "attention/params.hpp"

namespace truetile::kernels {

// What backward keeps for each query.
struct alignas(8) Statistic {
  float log_sum;  // the LSE in base 2, so that P = exp2(logit - log_sum)
  float shift;    // dLSE - dO . O, so that dS = P * (dP + shift)
};

// Past this size the rounding of logit - log sum starts to show, and P is cut off at 1.
inline constexpr float kHugeLogSum = 0x1p20F;

// Past this size nothing is left of that difference. The log sum is then lowered by more than its
// error, which keeps P exact where one key dominates.
inline constexpr float kUnresolvedLogSum = 0x1p23F;
inline constexpr float kLogSumMargin = 0x1p-21F;

// The float32 sums of dQ keep each 32 columns in the order in which threads hold them, which is
// free of bank conflicts: 8 adjacent columns are two groups of 4 that lie 16 apart.
inline constexpr int kSumPanelColumns = 32;

constexpr int place_in_sums(int column) {
  return column / 32 * 32 + column % 8 / 4 * 16 + column % 32 / 8 * 4 + column % 4;
}

// The portable fused kernel keeps each 16 columns as four lanes hold them, so that a lane adds 16
// bytes.
constexpr int place_in_quads(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

// The dS of some heads, between the dKdV kernel and a dQ kernel that reads it. It is cut into
// squares of 64 keys by 64 queries, of which only the visible ones are kept. Those of the same keys
// make a strip. Within it, each 8 queries are eight core matrices of [key][query], as wgmma reads
// them.
struct StoredDs {
  static constexpr int kSide = 64;
  static constexpr int kCoreSide = 8;
  static constexpr int kCoreBytes = 2 * kCoreSide * kCoreSide;
  static constexpr int kQueryBytes = 2 * kSide;
  static constexpr int kSquareBytes = kSide * kQueryBytes;

  u8* data = nullptr;  // null if dS is not stored
  int heads = 0;       // of a sequence
  int first_head = 0;  // counted through the batch
  int head_squares = 0;
  int pitch = 0;        // in squares, from a strip's query 0 to that of the next
  bool tapers = false;  // each strip is one square shorter than the one before

  // The square at which a strip would have query 0.
  constexpr int strip(int batch, int head, u32 first_key) const {
    const int index = static_cast<int>(first_key / kSide);
    return (batch * heads + head - first_head) * head_squares + index * pitch -
           (tapers ? index * (index + 1) / 2 : 0);
  }
};

inline constexpr int kRowLanes = 8;  // threads that share a row, 16 bytes each at a time
inline constexpr int kRowsPerCta = 32;
inline constexpr int kRowCtaThreads = kRowLanes * kRowsPerCta;
inline constexpr int kSinkThreads = 1024;

// A CTA takes adjacent rows of one head, and adjacent CTAs take adjacent heads.
struct RowGrid {
  int rows;
  u32 heads;
  int columns;
  Element element;

  constexpr u32 ctas_per_head() const { return ceil_div(rows, kRowsPerCta); }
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
  Rows<float> query_sums;  // null unless the fused kernel follows
  int sum_columns;
  u32* counters;  // two, of the kernels that do not wait for the dKdV kernel
  MaskGate gate;  // of the sums
};

struct RoundSumsParams {
  RowGrid grid;
  Rows<const float> sums;
  Rows<u16> result;
  float scale;
  bool in_quads;  // the order of the sums: see place_in_quads()
  MaskGate gate;
};

struct AddPartsParams {
  RowGrid grid;
  Rows<const u16> parts;  // `count` adjacent heads for each of the result's
  Rows<u16> result;
  int count;
};

struct SinkGradientParams {
  HeadTable sinks;
  const float* lse;  // the statistics' own lack the levels of a bias
  const Statistic* statistics;
  float* result;
  i64 batch;
  int rows;
};

}  // namespace truetile::kernels
