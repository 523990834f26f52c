// What the host and gather.cuh agree on.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

inline constexpr int kGatherThreads = 256;
inline constexpr int kGatherRank = 4;

struct GatherParams {
  const u16* source;
  u16* destination;  // contiguous
  i64 shape[kGatherRank];
  i64 strides[kGatherRank];
  i64 count;
};

}  // namespace truetile::kernels
