// The indexer's scores from Ampere on. A CTA widens one query's heads into shared memory. Each warp
// reads 16 keys at a time straight into registers, where a lane has 16 adjacent codes of every 64,
// so Q's columns are stored in the same order. Widening and ldmatrix bound it.
#pragma once

#include "core/sm80_tile.cuh"
#include "indexer/params.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels::sm80 {

class KeyScores {
 public:
  static TT_DEVICE void run(const KeyScoresParams& params) {
    __shared__ Queries q;
    __shared__ float weights[kIndexerHeads];
    const int row = blockIdx.x / params.query_ctas;
    const i64 query = params.round.begin + row;
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    const SeenKeys seen = params.seen.of(query);
    const int start = seen.keys.begin + blockIdx.x % params.query_ctas * kIndexerKeys;
    if (start >= seen.keys.end || seen.keys.size() < params.scores.fewest_keys) return;

    if (const int head = threadIdx.x; head < kIndexerHeads) {
      const float* const own = params.weights + query * params.weight_strides[0];
      weights[head] = head < params.heads ? own[head * params.weight_strides[1]] : 0;
    }
    const int warp_row = threadIdx.x / kWarpThreads * kWarpRows;
    if (warp_row < kIndexerHeads) {
      const Operand<kIndexerDim> heads = widened(params, [&](int i) {
        const int head = warp_row + fragment_row(i);
        return SourceRow{params.q + row * params.q_strides[0] + head * params.q_strides[1],
                         head < params.heads};
      });
      for (int i = 0; i < kIndexerDim / 4; ++i) {
        const int column = i / 4 * kMmaDepth + i / 2 % 2 * 8 + fragment_column();
        ptx::store_word(q.address() + q.swizzled(q.offset(warp_row + fragment_row(i % 2), column)),
                        heads.slices[i / 4][i % 4]);
      }
    }
    __syncthreads();

#pragma unroll 1
    for (int first = start + warp_row; first < seen.keys.end;
         first += params.query_ctas * kIndexerKeys) {
      float scales[kThreadRows];
      const Operand<kIndexerDim> keys[] = {widened(params, [&](int i) {
        const u32 key = min(first + fragment_row(i), seen.keys.end - 1);
        const u32 index = params.page_size.divide(key);
        const i64 slot = key - index * params.page_size.value;
        const i64 page = params.seen.page(seen.request, index);
        scales[i] =
            page < 0
                ? ptx::nan()
                : params.scales[page * params.scale_strides[0] + slot * params.scale_strides[1]];
        return SourceRow{params.k + page * params.k_strides[0] + slot * params.k_strides[1],
                         page >= 0};
      })};
      Accumulator<kIndexerHeads> products[1] = {};
      multiply_transposed<kIndexerDim>(products, rows_held(keys), q);
      float sums[kThreadRows] = {};
      products[0].for_each([&](float product, int i, int index) {
        sums[i] = fmaf(ptx::relu(product),
                       weights[fragment_column() + products[0].column_offset(index)], sums[i]);
      });
      for (int i = 0; i < kThreadRows; ++i) {
        const float score = ptx::sum_lanes<4>(sums[i]) * scales[i];
        if (fragment_column() == 0)
          params.scores.write(row, seen.keys, first + fragment_row(i), score);
      }
    }
  }

 private:
  using Queries = SmemTile<Element::float16, kIndexerHeads, kIndexerDim>;
  static_assert(kKeyScoresThreads / kWarpThreads * kWarpRows == kIndexerKeys);

  // `source_of(i)` gives the codes of the thread's `i`th row.
  static TT_DEVICE Operand<kIndexerDim> widened(const KeyScoresParams& params, auto source_of) {
    Operand<kIndexerDim> rows;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const auto [data, present] = source_of(i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int chunk = half * 4 + ptx::lane() % 4;
        const uint4 read =
            present && chunk * 16 < params.dim ? static_cast<const uint4*>(data)[chunk] : uint4{};
        const u32 codes[] = {read.x, read.y, read.z, read.w};
#pragma unroll
        for (int pair = 0; pair < 8; ++pair) {
          rows.slices[half * 4 + pair / 2][pair % 2 * 2 + i] =
              ptx::e4m3x2_to_f16x2(ptx::half_of(codes[pair / 2], pair % 2));
        }
      }
    }
    return rows;
  }
};

}  // namespace truetile::kernels::sm80
