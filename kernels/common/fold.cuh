// The first pass of the fast route. MX scales are powers of two, so each can move into its block's
// exponents, relative to the largest scale of the row. That leaves e4m3 codes and one factor a row.
//
// A warp folds a row at a time. The pass also gathers what fold_verdict.cuh decides on: how far
// blocks lie below their rows' tops, and an audit of a sample of the product's elements.
#pragma once

#include "common/decode.cuh"
#include "common/fold.hpp"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace truetile::kernels {

class Fold {
 public:
  static TT_DEVICE void run(const FoldParams& params) {
    __shared__ u32 rows_taken;
    __shared__ u32 depths[2];
    __shared__ float errors[kAuditsPerBlock];
    if (threadIdx.x == 0) rows_taken = depths[0] = depths[1] = 0;
    __syncthreads();
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();

    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    if (warp < kAuditsPerBlock) errors[warp] = audit(params, blockIdx.x * kAuditsPerBlock + warp);
    while (true) {
      const u32 taken = ptx::uniform(ptx::lane() == 0 ? atomicAdd(&rows_taken, 1) : 0);
      u32 row = taken * gridDim.x + blockIdx.x;
      const int side = row >= params.operands[0].rows;
      if (side == 1) row -= params.operands[0].rows;
      if (row >= params.operands[side].rows) break;
      with_mx_format(params.operands[side].source.format, [&]<Format kFormat>() {
        const u32 depth = fold_row<kFormat>(params.operands[side], row, params.columns);
        if (ptx::lane() == 0) atomicMax(&depths[side], depth);
      });
    }

    __syncthreads();
    if (threadIdx.x != 0) return;
    FoldReport report = {{static_cast<u16>(depths[0]), static_cast<u16>(depths[1])}, 0};
    for (const float error : errors) report.squared_error += error * error;
    params.reports[blockIdx.x] = report;
  }

 private:
  static constexpr int kBlock = 32;
  static constexpr int kBias = 127;
  static constexpr int kTopExponent = kBias + 8;  // of e4m3's largest values
  static constexpr u32 kUnfoldable = 255;         // as a depth
  static constexpr int kNoBlock = -1;             // likewise
  // Two rows' factors within this range leave float32 room for the sum of codes and for alpha.
  static constexpr int kMostTopPower = 44;

  // One row of an operand, as a warp sees it.
  struct Row {
    const BlockMatrix& source;
    const u8* codes;
    const u8* scales;
    int top_scale = 0;
    int shift;  // takes the largest code of the top block to e4m3's largest binade

    TT_DEVICE Row(const BlockMatrix& source, i64 row, int columns)
        : source(source),
          codes(source.data + row * source.row_bytes),
          scales(source.scales + source.layout.row_offset(row)),
          shift(source.format == Format::mxfp8 ? 0 : source.format == Format::mxfp4 ? 6 : -7) {
      constexpr int kLoads = 8;
#pragma unroll 1
      for (int first = 0; first < columns; first += kLoads * kWarpThreads * kBlock) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int column = first + (i * kWarpThreads + ptx::lane()) * kBlock;
          top_scale = max(top_scale, scale_at(smaller(column, columns - 1)));
        }
      }
      top_scale = ptx::warp_max(top_scale);
    }

    TT_DEVICE int scale_at(u32 column) const {
      return scales[source.layout.offset(0, column / kBlock)];
    }

    // Stops short of where codes would vanish, so that the depth of their block still shows.
    TT_DEVICE u32 multiplier(int scale) const {
      return max(scale - top_scale + shift + kBias, kBias / 2) * kExponentOnes;
    }

    TT_DEVICE float factor() const { return scalbnf(1, top_scale - shift - kBias); }

    // An octet from each of four blocks in a row, not yet rounded.
    TT_DEVICE void sample(int first, int columns, Octet (&octets)[4]) const {
      with_mx_format(source.format, [&]<Format kFormat>() {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = smaller(first + i * kBlock, columns - 8);
          const u32 scale = multiplier(scale_at(column));
          octets[i] = Codes<kFormat, 1>::at(codes, column).decode(0, first + i * kBlock < columns ? scale : 0);
        }
      });
    }
  };

  // The codes of half an octet.
  static TT_DEVICE u32 rounded(const Octet& octet, int half) {
    const float2 low = pair_to_floats(octet.pairs[2 * half]);
    const float2 high = pair_to_floats(octet.pairs[2 * half + 1]);
    return ptx::to_e4m3x4({low.x, low.y, high.x, high.y});
  }

  static TT_DEVICE u32 larger(u32 a, u32 b) { return ptx::larger_magnitude<Element::bfloat16>(a, b); }

  // Returns the depth of the row's deepest block that is not all zero.
  template <Format kFormat>
  static TT_DEVICE u32 fold_row(const FoldedOperand& operand, i64 index, int columns) {
    constexpr int kLaneColumns = 16;
    constexpr int kWarpColumns = kWarpThreads * kLaneColumns;
    constexpr int kLoads = 4;
    const Row row(operand.source, index, columns);
    u8* const folded = operand.codes + index * columns;
    int depth = kNoBlock;

#pragma unroll 1
    for (int start = 0; start < columns; start += kLoads * kWarpColumns) {
      const int first = start + ptx::lane() * kLaneColumns;
      Codes<kFormat, 2> codes[kLoads] = {};
      int scales[kLoads] = {};
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int column = first + load * kWarpColumns;
        if (column >= columns) continue;
        codes[load] = Codes<kFormat, 2>::streamed(row.codes, column);
        scales[load] = row.scale_at(column);
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        u32 words[4];
        u32 largest = 0;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const Octet values = codes[load].decode(word / 2, row.multiplier(scales[load]));
          largest = larger(largest, larger(values.pairs[word % 2 * 2], values.pairs[word % 2 * 2 + 1]));
          words[word] = rounded(values, word % 2);
        }
        largest = larger(largest, ptx::exchange(largest, 1));
        const u32 exponent = larger(largest, largest << 16) >> 23 & 0xff;
        // Infinity and NaN wrap round to a great depth.
        if (exponent != 0) depth = max(depth, static_cast<u8>(kTopExponent - exponent));
        const int column = first + load * kWarpColumns;
        if (column < columns) {
          *reinterpret_cast<uint4*>(folded + column) = {words[0], words[1], words[2], words[3]};
        }
      }
    }
    if (ptx::lane() == 0) operand.factors[index] = row.factor();
    const bool in_range = depth == kNoBlock ? row.top_scale != 255 : abs(row.top_scale - kBias) <= kMostTopPower;
    return ptx::warp_max(in_range ? max(depth, 0) : kUnfoldable);
  }

  // Hopper's FP8 tensor cores add 32 products and the sum so far after cutting each to 13 bits
  // below the largest one's leading bit. Products of one sign make that a bias.
  static TT_DEVICE float cut(float value, float largest) {
    const float unit = __uint_as_float(max(__float_as_uint(largest) >> 23, 14U) - 13 << 23);
    return truncf(value * ptx::reciprocal(unit)) * unit;
  }

  // The relative error of one element of the product, by a model of the fast route. Four lanes
  // take 128 columns, after which the real sum moves to float32. Where products cancel, the error
  // is relative to the size that their sum would have with random signs.
  static TT_DEVICE float audit(const FoldParams& params, u32 sample) {
    constexpr int kQuadColumns = 128;
    const auto pick = [&](int side, u32 golden) {
      const FoldedOperand& operand = params.operands[side];
      return Row(operand.source, __umulhi(sample * golden, operand.rows), params.columns);
    };
    const Row a = pick(0, 0xc13fa9a9);  // a low-discrepancy sequence in two dimensions
    const Row b = pick(1, 0x91e10da5);
    float exact = 0;
    float fast = 0;
    float squares = 0;
#pragma unroll 1
    for (int start = 0; start < params.columns; start += kWarpThreads / 4 * kQuadColumns) {
      const int first = start + ptx::lane() / 4 * kQuadColumns + ptx::lane() % 4 * 8;
      Octet left[4];
      Octet right[4];
      a.sample(first, params.columns, left);
      b.sample(first, params.columns, right);
      float sum = 0;
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        float products[8];
        float largest = fabsf(sum);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const auto of_pair = [&](float2 pair) { return i % 2 == 0 ? pair.x : pair.y; };
          const auto value = [&](const Octet& octet) { return of_pair(pair_to_floats(octet.pairs[i / 2])); };
          const auto folded = [&](const Octet& octet) {
            const u16 codes = ptx::half_of(rounded(octet, i / 4), i / 2 % 2);
            return of_pair(halves_to_floats(ptx::e4m3x2_to_f16x2(codes)));
          };
          const float product = value(left[block]) * value(right[block]);
          exact += product;
          squares += product * product;
          products[i] = folded(left[block]) * folded(right[block]);
          largest = fmaxf(largest, fabsf(products[i]));
        }
        largest = ptx::max_lanes<4>(largest);
        float added = 0;
        for (const float product : products) added += cut(product, largest);
        sum = cut(sum, largest) + ptx::sum_lanes<4>(added);
        sum = cut(sum, fabsf(sum));
      }
      fast += sum / 4;
    }
    exact = ptx::sum_lanes<kWarpThreads>(exact);
    const float error = ptx::sum_lanes<kWarpThreads>(fast) - exact;
    const float size = fmaxf(exact * exact, ptx::sum_lanes<kWarpThreads>(squares));
    return size > 0 ? error * rsqrtf(size) : 0;
  }
};

}  // namespace truetile::kernels
