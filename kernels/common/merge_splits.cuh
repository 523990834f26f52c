// Combines the partial results of split requests, in the order of the splits. A warp takes up to
// kMergedColumns of a row.
#pragma once

#include "common/element.cuh"
#include "common/paged_schedule.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class MergeSplits {
 public:
  static TT_DEVICE void run(const PagedResults& results) {
    constexpr int kWarps = kMergeSplitsThreads / kWarpThreads;
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    const Divisor& warps_per_row = results.warps_per_row;
    u32 index = blockIdx.x * kWarps + ptx::uniform(threadIdx.x / kWarpThreads);
    // There is room for a row for every warp, so the first can be fetched beside the count.
    MergedRow row = results.merged[warps_per_row.divide(index)];
    for (const u32 end = results.totals->merged_rows * warps_per_row.value; index < end;) {
      merge(results, row, (index - warps_per_row.divide(index) * warps_per_row.value) * kMergedColumns);
      index += gridDim.x * kWarps;
      if (index < end) row = results.merged[warps_per_row.divide(index)];
    }
  }

 private:
  static constexpr int kLoads = kSplitsMergedAtOnce;
  static constexpr float kNoMaximum = -3.402823466e38F;

  static TT_DEVICE void merge(const PagedResults& results, const MergedRow& row, int first_column) {
    const int column = smaller(first_column + 4 * ptx::lane(), results.value_dim - 4);
    const float sink = results.sinks.data != nullptr ? lookup(results.sinks, 0, row.head) * kLog2E
                                                     : -ptx::infinity();
    float largest = fmaxf(sink, kNoMaximum);
    float sum = sink == -ptx::infinity() ? 0 : isnan(sink) ? sink : 1;
    float4 out = {};
#pragma unroll 1
    for (int first = 0; first < row.splits; first += kLoads) {
      const int count = smaller(row.splits - first, kLoads);
      const u32 partial = row.first_partial + first * row.partial_stride;
      const float* part = results.partial_out + i64{partial} * results.value_dim + column;
      float4 parts[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i, part += i64{row.partial_stride} * results.value_dim) {
        if (i < count) parts[i] = *reinterpret_cast<const float4*>(part);
      }
      const Weight own = ptx::lane() < count
                             ? results.partial_weights[partial + ptx::lane() * row.partial_stride]
                             : Weight{-ptx::infinity(), 0};
      __syncwarp();  // keeps ptxas from holding some of the loads back until the first has arrived
      const float power =
          fminf(fmaxf(own.power, kNoMaximum), -kNoMaximum);  // those that overflow tie
      const float before = largest;
      largest = fmaxf(largest, ptx::max_lanes<kWarpThreads>(power));
      const float correction = before == largest ? 1 : ptx::exp2(before - largest);
      const float weight = own.sum * ptx::exp2(power - largest);
      sum = fmaf(sum, correction, ptx::sum_lanes<kWarpThreads>(weight));
      out = {out.x * correction, out.y * correction, out.z * correction, out.w * correction};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const float w = ptx::from_lane(weight, i);
        out = {fmaf(w, parts[i].x, out.x), fmaf(w, parts[i].y, out.y), fmaf(w, parts[i].z, out.z),
               fmaf(w, parts[i].w, out.w)};
      }
    }

    const float normalizer = sum == 0 ? 0 : ptx::reciprocal(sum);
    const auto pair = [&](float low, float high) {
      low *= normalizer;
      high *= normalizer;
      return results.element == Element::bfloat16 ? ptx::pack<Element::bfloat16>(low, high)
                                                  : ptx::pack<Element::float16>(low, high);
    };
    // Lanes past the last column write it again, with the same values.
    *reinterpret_cast<uint2*>(results.out + row.out_offset + column) = {pair(out.x, out.y),
                                                                        pair(out.z, out.w)};
    if (results.lse != nullptr && ptx::lane() == 0)
      results.lse[row.lse_offset] = (largest + ptx::log2(sum)) * kLn2;
  }
};

}  // namespace truetile::kernels
