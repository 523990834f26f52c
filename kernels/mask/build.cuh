// The kernels that build a mask. The work itself is in params.hpp, where the CPU shares it.
#pragma once

#include "mask/params.hpp"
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

// One CTA for each tile, and one thread for each of its queries.
struct KeyRuns {
  static TT_DEVICE void run(const KeyRunsParams& params) {
    __shared__ int until[kMaskThreads / kWarpThreads];
    for (i64 tile = blockIdx.x; tile < params.tiles(); tile += gridDim.x) {
      params.run(tile, threadIdx.x == 0, [&](int block) {
        BlockView view = params.view(tile, threadIdx.x, block);
        until[threadIdx.x / kWarpThreads] = ~ptx::warp_max(~view.until);
        view.any = __syncthreads_or(view.any);
        for (const int of_warp : until) view.until = min(view.until, of_warp);
        view.all = __syncthreads_and(view.all);
        return view;
      });
    }
  }
};

}  // namespace truetile::kernels
