// What the host and gather.cuh agree on.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

inline constexpr int kGatherThreads = 256;
inline constexpr int kGatherRank = 8;

// Axes are listed from the innermost outwards.
struct GatherParams {
  const void* source;
  void* destination;  // contiguous
  i64 shape[kGatherRank];
  i64 strides[kGatherRank];
  i64 count;
  int rank;
  int element_bytes;  // 1, 2 or 4
};

}  // namespace truetile::kernels
