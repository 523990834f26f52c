// Makes a contiguous copy of a tensor whose layout another kernel cannot address.
#pragma once

#include "core/params.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

class Gather {
 public:
  static TT_DEVICE void run(const GatherParams& params) {
    if (params.element_bytes == 1) copy<u8>(params);
    if (params.element_bytes == 2) copy<u16>(params);
    if (params.element_bytes == 4) copy<u32>(params);
  }

 private:
  template <class T>
  static TT_DEVICE void copy(const GatherParams& params) {
    const i64 step = static_cast<i64>(gridDim.x) * kGatherThreads;
    for (i64 index = static_cast<i64>(blockIdx.x) * kGatherThreads + threadIdx.x;
         index < params.count; index += step) {
      i64 rest = index;
      i64 offset = 0;
      for (int axis = 0; axis < params.rank - 1; ++axis) {
        offset += rest % params.shape[axis] * params.strides[axis];
        rest /= params.shape[axis];
      }
      offset += rest * params.strides[params.rank - 1];
      static_cast<T*>(params.destination)[index] = static_cast<const T*>(params.source)[offset];
    }
  }
};

}  // namespace truetile::kernels
