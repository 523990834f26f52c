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

// NVFP4's global scale, if the caller gives it: a number, or the address of one.
struct Calibration {
  const float* address = nullptr;
  float number = 0;

  constexpr bool is_given() const { return address != nullptr || number != 0; }
  constexpr float global_scale() const {
    return nvfp4_calibrated_scale(address != nullptr ? *address : number);
  }
};

struct QuantizeParams {
  RowGroupGrid grid;
  SegmentSource source;
  u8* data;             // contiguous
  bool data_aligned;    // every segment is whole, and `data` is on a 16-byte boundary
  u8* scales;           // contiguous
  ScaleLayout layout;   // which counts scales, whatever their size
  float* global_scale;  // for NVFP4: written if there is a calibration, and else read
  Calibration calibration;
  Format format;
  bool round_up;  // for the MX formats
};

// fp8_rowwise and fp8_128x128 have blocks that no warp can hold, so a team of warps takes each. A
// round is the segments that the team holds at once.
inline constexpr int kLargeBlockWarps = 8;  // in a CTA
inline constexpr int kRoundSegments = 4;    // of a thread
inline constexpr int kSquareSize = info_of(Format::fp8_128x128).block_rows;

struct LargeBlockParams {
  SegmentSource source;  // `aligned` also says that `data` is on a 16-byte boundary
  u8* data;              // contiguous
  float* scales;         // contiguous
  i64 blocks;            // of all matrices
  i64 rows;              // of one matrix
  int rounds;            // at least 1
  int team_shift;        // a team has 2^team_shift warps
  bool square;           // a block is a square, which is one round of a whole CTA, and not a row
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
  BlockMatrix source;         // if repacked, its rows start on 16-byte boundaries
  bool source_aligned;        // every chunk is whole, and aligned to its size
  const float* global_scale;  // 1 if null
  i64 global_scale_stride;    // from one matrix's to the next's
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

// A thread takes 16 bytes of a row. All rows start on a multiple of that.
struct RepackParams {
  RowGroupGrid grid;
  const u8* source;
  i64 source_row_bytes;
  u8* out;  // contiguous
  bool is_fp4;
  bool to_plain;
};

}  // namespace truetile::kernels
