// What the host and the kernels of merge_attention agree on.
#pragma once

#include "core/params.hpp"

namespace truetile::kernels {

inline constexpr int kMergeThreads = 256;
inline constexpr int kMergeParts = 16;  // in one launch, whose parameters must fit 4 KiB

// Where the rows of an output begin, or where the values of an LSE lie. Strides count bytes.
struct MergeRows {
  char* data;
  i64 batch_stride;
  i64 query_stride;
  i64 head_stride;
};

struct MergePart {
  MergeRows out;
  i64 column_stride;
  MergeRows lse;
};

struct MergeParams {
  i64 rows;  // batch * queries * heads
  i64 queries;
  i64 heads;
  int columns;
  int row_lanes_log2;  // a row is shared by this many lanes of one warp
  int count;
  ChunkFormat part_format;
  ChunkFormat merged_format;
  MergePart merged;
  MergePart parts[kMergeParts];
};

// `merged` holds the gradients that arrive, and its lse.data is null if only that of out does.
// `part_format` covers `gradients` too.
struct MergeBackwardParams : MergeParams {
  MergePart gradients[kMergeParts];
};

static_assert(sizeof(MergeBackwardParams) <= 4096);

}  // namespace truetile::kernels
