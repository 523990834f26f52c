// The kernels that build a mask. The work itself is in build.hpp, where the CPU shares it.
#pragma once

#include "mask/build.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

// One thread for each piece.
struct MaskPieces {
  static TT_DEVICE void run(const auto& params) {
    const i64 threads = i64{gridDim.x} * kMaskThreads;
    for (i64 piece = i64{blockIdx.x} * kMaskThreads + threadIdx.x; piece < params.pieces();
         piece += threads)
      params.run(piece);
  }
};

// These two have one CTA for each piece.
struct FindRuns {
  static TT_DEVICE void run(const FindRunsParams& params) {
    __shared__ int until[kMaskThreads / kWarpThreads];
    for (i64 piece = blockIdx.x; piece < params.pieces(); piece += gridDim.x) {
      params.run(piece, threadIdx.x == 0, [&](auto view_of) {
        BlockView view = view_of(threadIdx.x);
        until[threadIdx.x / kWarpThreads] = ~ptx::warp_max(~view.until);
        view.any = __syncthreads_or(view.any);
        for (const int of_warp : until) view.until = min(view.until, of_warp);
        view.all = __syncthreads_and(view.all);
        return view;
      });
    }
  }
};

struct FillSlots {
  static TT_DEVICE void run(const FillSlotsParams& params) {
    __shared__ FillSlotsParams::Bits bits;
    for (i64 piece = blockIdx.x; piece < params.pieces(); piece += gridDim.x) {
      params.run(piece, bits, [](auto work) {
        work(threadIdx.x);
        __syncthreads();
      });
    }
  }
};

}  // namespace truetile::kernels
