// What the host and widen.cuh agree on.
#pragma once

#include "core/params.hpp"

namespace truetile::kernels {

inline constexpr int kWidenRowsThreads = 128;
inline constexpr int kPieceChunks = 768;  // at most

// Heads are counted through the batch.
struct WidenRowsParams {
  Strided<const u8> codes;
  u16* result;  // (heads, rows, columns), contiguous
  Element element;
  int rows;
  FastDivmod row_chunks = FastDivmod(1);
  int piece_rows;  // that a warp takes at a time
  FastDivmod head_pieces = FastDivmod(1);
  FastDivmod sequence_heads = FastDivmod(1);
  u32 heads;
  u32 early_heads;  // the others are left to the attention kernel
  u32* counters;  // the pieces that each head lacks, and the next late piece. Null if all are early
};

}  // namespace truetile::kernels
