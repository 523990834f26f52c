// The kernels that round q and k to int8, for fast=True. Memory bounds them.
//
// - int8 multiplies as fast as e4m3, and with a scale for a few rows it has a quarter of the error.
// - The keys' mean is taken off first, since softmax ignores it. Any vector would do, so it is that
//   of a sample.
// - Both are turned by one Hadamard matrix, which keeps q . k and spreads an outlier channel.
// - A query has its own scale. Keys share one with those that the same thread scores in a block.
#pragma once

#include "attention/int8_params.hpp"
#include "core/element.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

// A CTA takes one KV head, and each of its warps some whole rows.
struct KeyMean {
  static TT_DEVICE void run(const KeyMeanParams& params) {
    constexpr int kWarps = kMeanThreads / kWarpThreads;
    constexpr int kSamples = 8 * kWarps;
    __shared__ Chunk sums[kWarps][kWarpThreads];
    const int warp = threadIdx.x / kWarpThreads;
    const int column = ptx::lane() * kChunkColumns;
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    Chunk sum = {};
    if (column < params.k.columns) {
#pragma unroll
      for (int sample = warp; sample < warp + kSamples; sample += kWarps) {
        const int key = static_cast<int>(i64{params.keys} * (2 * sample + 1) / (2 * kSamples));
        const uint4 words = *reinterpret_cast<const uint4*>(
            params.k.at(blockIdx.x / params.kv_heads, key, blockIdx.x % params.kv_heads) + column);
        const u32 pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
        for (int i = 0; i < kChunkColumns; ++i)
          sum.values[i] += ptx::widen(pairs[i / 2] >> i % 2 * 16, params.element) / kSamples;
      }
    }
    sums[warp][ptx::lane()] = sum;
    __syncthreads();
    if (threadIdx.x >= kMostInt8Dim) return;
    float mean = 0;
    for (const auto& of_warp : sums)
      mean += of_warp[threadIdx.x / kChunkColumns].values[threadIdx.x % kChunkColumns];
    params.means[i64{blockIdx.x} * kMostInt8Dim + threadIdx.x] = mean;
  }
};

// Four lanes share a row. Codes come out in the order in which those hold them, which is the same
// for q and k.
template <ToInt8Config kConfig>
class ToInt8 {
 public:
  static TT_DEVICE void run(const ToInt8Params& params) {
    const bool of_keys = blockIdx.x < params.key_ctas;
    const Int8Side& side = params.sides[!of_keys];
    const u32 cta = blockIdx.x - (of_keys ? 0 : params.key_ctas);
    const u32 head = cta % side.heads;
    const u32 block = cta / side.heads % side.blocks;
    const int batch = cta / side.heads / side.blocks;
    const int row = block * kConfig.block_keys + threadIdx.x / kInt8RowLanes;
    const int part = threadIdx.x % kInt8RowLanes;
    const u32 kv_heads = params.sides[0].heads;
    const float* const mean =
        params.means + (i64{batch} * kv_heads + head / (side.heads / kv_heads)) * kMostInt8Dim;
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();

    // The last row stands in for those past it, which changes no scale by much.
    const u16* const source = side.source.at(batch, min(row, side.rows - 1), head);
    const auto column_of = [&](int chunk) {
      return (chunk * kInt8RowLanes + part) * kChunkColumns;
    };
    uint4 loaded[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      loaded[chunk] = column_of(chunk) < side.source.columns
                          ? *reinterpret_cast<const uint4*>(source + column_of(chunk))
                          : uint4{};
    }
    float values[kOwn];
    float dot = 0;
    const float mean_factor = of_keys ? -1 : 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Chunk own =
          Access<kConfig.element, true>::load(reinterpret_cast<const char*>(&loaded[chunk]), 0, 0);
      const Chunk means = *reinterpret_cast<const Chunk*>(mean + column_of(chunk));
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i) {
        dot = fmaf(own.values[i], means.values[i], dot);
        values[chunk * kChunkColumns + i] = fmaf(mean_factor, means.values[i], own.values[i]);
      }
    }
    rotate(values, part);

    const float largest = largest_sharing_a_scale(values, of_keys);
    const float scale = largest < ptx::infinity() ? largest / kLargestCode : ptx::nan();
    dot = ptx::sum_lanes<kInt8RowLanes>(dot);
    if (of_keys && threadIdx.x < kWarpThreads && threadIdx.x % 8 == 0)
      params.scales.keys.of({batch}, head)[4 * block + threadIdx.x / 8] = scale;
    if (row >= side.rows) return;
    if (!of_keys && part == 0)
      params.scales.queries.of({batch}, head)[row] = {scale / kConfig.dim, dot};
    store(values, kLargestCode / largest, side.codes.at(batch, row, head) + part * sizeof(uint4));
  }

 private:
  static constexpr int kOwn = kConfig.dim / kInt8RowLanes;
  static constexpr int kChunks = kOwn / kChunkColumns;
  static constexpr float kLargestCode = 127;

  // Rows grow by sqrt(dim). Without the signs, a part that all channels share would end in one.
  static TT_DEVICE void rotate(float (&values)[kOwn], int part) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (__popc(i & i >> 1 & 0x15) % 2 == 1) values[i] = -values[i];
    }
#pragma unroll
    for (int step = 1; step < kOwn; step *= 2) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (i & step) continue;
        const float difference = values[i] - values[i + step];
        values[i] += values[i + step];
        values[i + step] = difference;
      }
    }
#pragma unroll
    for (int step = 1; step < kInt8RowLanes; step *= 2) {
      const float sign = part & step ? -1 : 1;
#pragma unroll
      for (float& value : values) value = fmaf(sign, value, ptx::exchange(value, step));
    }
  }

  // The rotation has spread a NaN over its row, and as an integer that is the largest of all.
  static TT_DEVICE float largest_sharing_a_scale(const float (&values)[kOwn], bool of_keys) {
    __shared__ u32 of_warps[kConfig.threads() / kWarpThreads][4];
    float own = fabsf(values[0]);
#pragma unroll
    for (const float value : values) own = fmaxf(own, fabsf(value));
    u32 bits = ::max(__float_as_uint(own), __float_as_uint(0x1p-100F));
    for (int step = 1; step < (of_keys ? 8 : kInt8RowLanes); step *= 2)
      bits = ::max(bits, ptx::exchange(bits, step));
    if (of_keys) {
      of_warps[threadIdx.x / kWarpThreads][ptx::lane() / 8] = bits;
      __syncthreads();
      for (const auto& of_warp : of_warps) bits = ::max(bits, of_warp[ptx::lane() / 8]);
    }
    return __uint_as_float(bits);
  }

  static TT_DEVICE void store(const float (&values)[kOwn], float factor, u8* destination) {
    const auto code = [&](int i) { return __float_as_uint(fmaf(values[i], factor, kIntegerBias)); };
    const auto word = [&](int i) {
      return __byte_perm(__byte_perm(code(i), code(i + 1), 0x40),
                         __byte_perm(code(i + 2), code(i + 3), 0x40), 0x5410);
    };
#pragma unroll
    for (int i = 0; i < kOwn; i += sizeof(uint4))
      *reinterpret_cast<uint4*>(destination + i * kInt8RowLanes) = {word(i), word(i + 4),
                                                                    word(i + 8), word(i + 12)};
  }
};

}  // namespace truetile::kernels
