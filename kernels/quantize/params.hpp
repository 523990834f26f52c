// What the host and the kernels of quantize.cuh agree on.
#pragma once

#include "core/format.hpp"
#include "core/params.hpp"

namespace truetile::kernels {

inline constexpr int kQuantizeThreads = 128;
// What a thread quantises of a row: an NVFP4 block, or half an MX block.
inline constexpr int kSegmentColumns = 16;

// A thread works on the same columns of several rows, whose loads overlap. Such a group of rows is
// spread evenly over a tile of swizzled scales, which makes its scales neighbours in memory.
inline constexpr int kGroupRows = 4;
inline constexpr int kGroupRowStep = kSwizzleRows / kGroupRows;

// How threads cover a batch of matrices, and the padding of their scales.
struct RowGroupGrid {
  i64 rows;         // of one matrix
  i64 scale_rows;   // the same, with padding
  u64 groups;       // of one matrix
  u64 row_threads;  // side by side
  u64 threads;

  static constexpr RowGroupGrid covering(i64 matrices, i64 rows, i64 scale_rows, u64 row_threads) {
    const u64 groups = scale_rows / kSwizzleRows * kGroupRowStep +
                       min(static_cast<int>(scale_rows % kSwizzleRows), kGroupRowStep);
    return {rows, scale_rows, groups, row_threads, matrices * groups * row_threads};
  }
};

// The values to quantise. The rows of all matrices lie `row_bytes` apart.
struct SegmentSource {
  const char* data;
  i64 row_bytes;
  i64 columns;
  bool aligned;  // every segment is whole and on a 16-byte boundary
};

struct QuantizeParams {
  RowGroupGrid grid;
  SegmentSource source;
  u8* data;           // contiguous
  bool data_aligned;  // every segment is whole, and `data` is on a 16-byte boundary
  u8* scales;         // contiguous
  ScaleLayout layout;
  const float* global_scale;  // for NVFP4
  Format format;
  bool round_up;  // for the MX formats
};

struct GlobalScaleParams {
  RowGroupGrid grid;
  SegmentSource source;
  Element element;
  u32* counters;  // two, which are zero before and after
  float* global_scale;
};

struct DequantizeParams {
  RowGroupGrid grid;
  BlockMatrix source;
  bool source_aligned;        // every chunk is whole, and aligned to its size
  const float* global_scale;  // 1 if null
  i64 columns;
  char* out;  // contiguous
  ChunkFormat out_format;
};

// The grid is that of `out`, with a thread for each of its columns.
struct ConvertScalesParams {
  RowGroupGrid grid;
  i64 blocks;
  const u8* source;
  ScaleLayout source_layout;
  i64 source_rows;  // of one matrix, with padding
  u8* out;
  ScaleLayout out_layout;
};

}  // namespace truetile::kernels
