// The passes of an expert layer over whole rows. A thread makes one chunk. Memory bounds them.
#pragma once

#include "experts/params.hpp"
#include "gemm/groups.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

// Returns false for a thread past the last chunk.
TT_DEVICE bool start_chunk(i64 chunks, int row_chunks, i64& row, int& column) {
  const i64 chunk = i64{blockIdx.x} * kRowThreads + threadIdx.x;
  row = chunk / row_chunks;
  column = static_cast<int>(chunk - row * row_chunks) * kChunkColumns;
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_launch();
  return chunk < chunks;
}

template <Element kElement>
TT_DEVICE Chunk load_chunk(const u16* source) {
  return Access<kElement, true>::load(reinterpret_cast<const char*>(source), 0, kChunkColumns);
}

// For the GEMM kernels that do not gather their own tokens.
struct GatherRows {
  static TT_DEVICE void run(const GatherRowsParams& params) {
    i64 row;
    int column;
    if (!start_chunk(params.chunks, params.row_chunks, row, column)) return;
    const auto* const source =
        reinterpret_cast<const uint4*>(params.source + params.sources[row] * params.row_bytes);
    const int chunk = column / kChunkColumns;
    reinterpret_cast<uint4*>(params.result)[row * params.row_chunks + chunk] = source[chunk];
  }
};

// For the GEMM kernels that do not gate their own sums.
class Activate {
 public:
  static TT_DEVICE void run(const ActivateParams& params) {
    params.element == Element::float16 ? activate<Element::float16>(params)
                                       : activate<Element::bfloat16>(params);
  }

 private:
  template <Element kElement>
  static TT_DEVICE void activate(const ActivateParams& params) {
    i64 row;
    int column;
    if (!start_chunk(params.chunks, params.row_chunks, row, column)) return;
    const Gating& gating = params.gating;
    const int outputs = params.row_chunks * kChunkColumns;
    const u16* const first = params.features + 2 * row * outputs + column * gating.stride;
    const Chunk both[] = {
        load_chunk<kElement>(first),
        load_chunk<kElement>(first + (gating.in_halves() ? outputs : kChunkColumns))};
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      const float* const pair = both[2 * i / kChunkColumns].values + 2 * i % kChunkColumns;
      result.values[i] = gated(gating, gating.in_halves() ? both[0].values[i] : pair[0],
                               gating.in_halves() ? both[1].values[i] : pair[1]);
    }
    Access<kElement, true>::store(reinterpret_cast<char*>(params.outputs + row * outputs + column),
                                  0, kChunkColumns, result);
  }
};

// Weighs each token's rows, and adds them in the order of its choices.
class Combine {
 public:
  static TT_DEVICE void run(const CombineParams& params) {
    params.out_format.element == Element::float16 ? combine<Element::float16>(params)
                                                  : combine<Element::bfloat16>(params);
  }

 private:
  static constexpr int kAtOnce = 4;

  template <Element kElement>
  static TT_DEVICE void combine(const CombineParams& params) {
    i64 token;
    int column;
    if (!start_chunk(params.chunks, params.row_chunks, token, column)) return;
    const i64 columns = params.row_chunks * kChunkColumns;
    Chunk sum = {};
#pragma unroll 1
    for (int first = 0; first < params.choices; first += kAtOnce) {
      float weights[kAtOnce];
      Chunk terms[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int choice = min(first + i, params.choices - 1);
        const int stated = params.rows[token * params.choices + choice];
        const int row = choice == first + i ? stated : kNoExpert;
        const float weight = lookup(params.weights, token, choice);
        weights[i] = row >= 0 ? weight : row == kNoExpert ? 0 : ptx::nan();
        if (row >= 0) terms[i] = load_chunk<kElement>(params.results + row * columns + column);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kChunkColumns; ++i) {
        float& value = sum.values[i % kChunkColumns];
        value = fmaf(weights[i / kChunkColumns], terms[i / kChunkColumns].values[i % kChunkColumns],
                     value);
      }
    }
    char* const destination = params.out + token * params.out_row_bytes + column * sizeof(u16);
    params.out_format.aligned
        ? Access<kElement, true>::store(destination, sizeof(u16), kChunkColumns, sum)
        : Access<kElement, false>::store(destination, sizeof(u16), kChunkColumns, sum);
  }
};

}  // namespace truetile::kernels
