// Finds NVFP4's global scale from the largest finite magnitude of a tensor.
#pragma once

#include "common/strip.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class GlobalScale {
 public:
  static TT_DEVICE void run(const GlobalScaleParams& params) {
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    u32 largest = 0;
    if (params.element == Element::bfloat16) largest = scan<Element::bfloat16>(params);
    if (params.element == Element::float16) largest = scan<Element::float16>(params);
    if (params.element == Element::float32) largest = scan<Element::float32>(params);

    u32* const largest_so_far = &params.counters[0];
    u32* const finished_blocks = &params.counters[1];
    largest = __reduce_max_sync(ptx::kAllLanes, largest);
    if (ptx::lane() == 0) atomicMax(largest_so_far, largest);
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence();
    if (atomicInc(finished_blocks, gridDim.x - 1) != gridDim.x - 1) return;
    __threadfence();
    *params.global_scale = nvfp4_global_scale(__uint_as_float(atomicExch(largest_so_far, 0)));
  }

 private:
  // Goes backwards, which leaves in the L2 cache what the quantiser reads first.
  template <Element kElement>
  static TT_DEVICE u32 scan(const GlobalScaleParams& params) {
    const i64 step = static_cast<i64>(gridDim.x) * kQuantizeThreads;
    u32 largest = 0;
    for (i64 thread = params.grid.threads - 1 - thread_in_grid(); thread >= 0; thread -= step) {
      const TeamStrips<kElement> values(params.source, Team(params.grid, thread));
#pragma unroll
      for (const Strip<kElement>& strip : values.strips) {
        largest = max(largest, largest_finite_bits(strip));
      }
    }
    return largest;
  }

  template <Element kElement>
  static TT_DEVICE u32 largest_finite_bits(const Strip<kElement>& strip) {
    if (const u32 bits = strip.largest_bits(); bits < kInfinityBits) return bits;
    u32 largest = 0;
#pragma unroll
    for (int column = 0; column < kStripColumns; ++column) {
      const u32 bits = __float_as_uint(strip[column]) & kNanBits;
      if (bits < kInfinityBits) largest = max(largest, bits);
    }
    return largest;
  }
};

}  // namespace truetile::kernels
