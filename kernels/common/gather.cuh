// Makes a contiguous copy of a 16-bit tensor whose layout TMA cannot address.
#pragma once

#include "common/gather.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

struct Gather {
  static TT_DEVICE void run(const GatherParams& params) {
    const i64 step = static_cast<i64>(gridDim.x) * kGatherThreads;
    for (i64 index = static_cast<i64>(blockIdx.x) * kGatherThreads + threadIdx.x;
         index < params.count; index += step) {
      i64 rest = index;
      i64 offset = 0;
#pragma unroll
      for (int axis = kGatherRank - 1; axis > 0; --axis) {
        offset += rest % params.shape[axis] * params.strides[axis];
        rest /= params.shape[axis];
      }
      params.destination[index] = params.source[offset + rest * params.strides[0]];
    }
  }
};

}  // namespace truetile::kernels
