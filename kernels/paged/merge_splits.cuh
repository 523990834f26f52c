// Combines the partial results of split-KV. A warp takes some columns of one row.
//
// The cost is round trips to L2, so a warp loads all its splits before it uses any. With many
// splits it reads four or eight abreast, so that up to 136 take one round trip. That saves 5 us on
// an H100. With many rows of MLA's width, most of which have few splits, it takes a whole row.
// Partial results carry a power and a sum in place of an LSE, which would lose the count of keys
// beside a huge score.
#pragma once

#include "core/element.cuh"
#include "paged/params.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class MergeSplits {
 public:
  static TT_DEVICE void run(const MergeSplitsParams& params) {
    constexpr int kWarps = kMergeSplitsThreads / kWarpThreads;
    const FastDivmod& warps_per_row = params.warps_per_row;
    u32 index = blockIdx.x * kWarps + ptx::uniform(threadIdx.x / kWarpThreads);
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    // There is room for a row for every warp, so the first can be fetched beside the count.
    MergedRow next = params.merged[warps_per_row.divide(index)];
    const u32 rows = params.totals->merged_rows;
    if (rows >= 2 * gridDim.x * kWarps && warps_per_row.value == kWholeRow && params.abreast == 1)
      return merge_whole_rows(params, index, gridDim.x * kWarps, rows);
    for (const u32 end = rows * warps_per_row.value; index < end;) {
      const MergedRow row = next;
      const int part = index - warps_per_row.divide(index) * warps_per_row.value;
      index += gridDim.x * kWarps;
      if (index < end) next = params.merged[warps_per_row.divide(index)];
      if (params.abreast == 8) {
        merge<8, kLoads>(params, row, part);
      } else if (params.abreast == 4) {
        merge<4, kLoads>(params, row, part);
      } else if (ptx::uniform(row.splits) <= kFewLoads) {
        merge<1, kFewLoads>(params, row, part);
      } else {
        merge<1, kLoads>(params, row, part);
      }
    }
  }

 private:
  // One more, so that four abreast cover a split for each of an H100's 66 pairs of CTAs.
  static constexpr int kLoads = kSplitsMergedAtOnce + 1;
  static constexpr int kFewLoads = 3;
  static constexpr int kWholeRow = 4;  // in parts

  // The bits are those that a warp for each part would give.
  static TT_DEVICE void merge_whole_rows(const PagedResults& results, u32 index, u32 warps,
                                         u32 rows) {
    for (MergedRow next = results.merged[index]; index < rows;) {
      const MergedRow row = next;
      index += warps;
      if (index < rows) next = results.merged[index];
      if (ptx::uniform(row.splits) <= kFewLoads) {
        merge<1, kFewLoads, kWholeRow>(results, row, 0);
      } else {
#pragma unroll 1
        for (int part = 0; part < kWholeRow; ++part) merge<1, kLoads>(results, row, part);
      }
    }
  }

  template <int kAbreast, int kInFlight, int kParts = 1>
  static TT_DEVICE void merge(const PagedResults& results, const MergedRow& row, int first_part) {
    constexpr int kRowLanes = kWarpThreads / kAbreast;
    constexpr int kOwnWeights = ceil_div(kInFlight, kRowLanes);
    const int lane = ptx::lane() % kRowLanes;
    // Lanes past the last columns take those again, and write the same values.
    const auto chunk_of = [&](int part) {
      return min((first_part + part) * merged_columns(kAbreast) / kPartialChunk + lane / 4,
                 (results.value_dim - 1) / kPartialChunk);
    };
    const float* const columns =
        results.partial_out + chunk_of(0) * 2 * kPartialChunk + lane % 4 * 4;
    const float sink = results.sinks.data != nullptr && row.head >= 0
                           ? lookup(results.sinks, 0, row.head) * kLog2E
                           : -ptx::infinity();
    float largest = fmaxf(sink, -kLargestFloat);
    float sum = sink == -ptx::infinity() ? 0 : isnan(sink) ? sink : 1;
    float4 outs[kParts] = {};
#pragma unroll 1
    for (int first = 0; first < row.splits; first += kInFlight * kAbreast) {
      const auto split_of = [&](int load) {
        return first + load * kAbreast + ptx::lane() / kRowLanes;
      };
      const auto partial_of = [&](int load) {
        return row.first_partial + split_of(load) * row.partial_stride;
      };
      // Two splits apart, a row has the same place in its pair.
      const float* next[] = {columns + partial_offset(partial_of(0), results.value_dim),
                             columns + partial_offset(partial_of(1), results.value_dim)};
      const i64 step = partial_offset(2 * kAbreast * row.partial_stride, results.value_dim);
      float4 loaded[kParts][kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; next[i++ % 2] += step) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const int further = (chunk_of(part) - chunk_of(0)) * 2 * kPartialChunk;
          if (split_of(i) < row.splits)
            loaded[part][i] = ptx::load_in_order<float4>(next[i % 2] + further);
        }
      }
      // These are needed first and loaded last, or ptxas holds back some of the others.
      Denominator own[kOwnWeights];
#pragma unroll
      for (int i = 0; i < kOwnWeights; ++i) {
        const int load = i * kRowLanes + lane;
        own[i] = {-ptx::infinity(), 0};
        if (load < kInFlight && split_of(load) < row.splits) {
          const auto [power, sum] =
              ptx::load_in_order<float2>(results.partial_denominators + partial_of(load));
          own[i] = {power, sum};
        }
      }

      const float before = largest;
#pragma unroll
      for (Denominator& weight : own) {
        weight = weight.finite();
        largest = fmaxf(largest, weight.power);
      }
      largest = ptx::max_lanes<kWarpThreads>(largest);
      const float correction = before == largest ? 1 : ptx::exp2(before - largest);
      float added = 0;
#pragma unroll
      for (Denominator& weight : own) added += weight.sum *= ptx::exp2(weight.power - largest);
      sum = fmaf(sum, correction, ptx::sum_lanes<kWarpThreads>(added));
      for (float4& out : outs)
        out = {out.x * correction, out.y * correction, out.z * correction, out.w * correction};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float w = ptx::from_lane(own[i / kRowLanes].sum, ptx::lane() - lane + i % kRowLanes);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const float4 in = loaded[part][i];
          float4& out = outs[part];
          out = {fmaf(w, in.x, out.x), fmaf(w, in.y, out.y), fmaf(w, in.z, out.z),
                 fmaf(w, in.w, out.w)};
        }
      }
    }

    const float normalizer = sum == 0 ? 0 : ptx::reciprocal(sum);
    const auto finished = [&](float value) {
#pragma unroll
      for (int mask = kRowLanes; mask < kWarpThreads; mask *= 2)
        value += ptx::exchange(value, mask);
      return value * normalizer;
    };
    const auto write = [&](int column, float low, float high) {
      if (column >= results.value_dim) return;
      if (results.element == Element::float32) {
        float* const floats = reinterpret_cast<float*>(results.out) + row.out_offset;
        *reinterpret_cast<float2*>(floats + column) = {low, high};
        return;
      }
      if (results.residual != nullptr) {
        *reinterpret_cast<uchar2*>(results.residual + row.lse_offset * results.value_dim +
                                   column) = {residual_of(low, results.element),
                                              residual_of(high, results.element)};
      }
      *reinterpret_cast<u32*>(results.out + row.out_offset + column) =
          results.element == Element::bfloat16 ? ptx::pack<Element::bfloat16>(low, high)
                                               : ptx::pack<Element::float16>(low, high);
    };
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float4& out = outs[part];
      out = {finished(out.x), finished(out.y), finished(out.z), finished(out.w)};
      const int column = chunk_of(part) * kPartialChunk + lane % 4 * 2;
      write(column, out.x, out.y);
      write(column + kPartialChunk / 2, out.z, out.w);
    }
    if (results.lse != nullptr && ptx::lane() == 0)
      results.lse[row.lse_offset] = (largest + ptx::log2(sum)) * kLn2;
    __syncwarp();
  }
};

}  // namespace truetile::kernels
