// Predicts the error of one element of the fast product, from a model of folding and of Hopper's
// FP8 tensor cores. They add 32 products and the sum so far after cutting each to 13 bits below the
// largest one's leading bit, which is a bias where products have one sign.
#pragma once

#include "common/fold.hpp"
#include "common/fold_row.cuh"

namespace truetile::kernels {

// Over some columns of the element's two rows.
struct Audit {
  static constexpr int kQuadColumns = 128;  // after which the kernel moves its sum to float32
  static constexpr int kWarpColumns = kWarpThreads / 4 * kQuadColumns;

  float exact;
  float error;
  float squares;

  TT_DEVICE void add(const Audit& other) {
    exact += other.exact;
    error += other.error;
    squares += other.squares;
  }

  // Where products cancel, relative to the size that their sum would have with random signs.
  TT_DEVICE float squared_relative_error() const {
    const float size = fmaxf(exact * exact, squares);
    return size > 0 ? error * error / size : 0;
  }

  // A warp audits every `parts`th kWarpColumns of the `sample`th element.
  static TT_DEVICE Audit of(const FoldParams& params, u32 sample, int part, int parts) {
    Audit audit = {};
    if (part * kWarpColumns >= params.columns) return audit;
    // The R2 low-discrepancy sequence, and every other sample on the diagonal, where the products
    // of a matrix with itself are all positive.
    const auto& [first_operand, second_operand] = params.operands;
    const u32 row = __umulhi(sample * 0xc13fa9a9, first_operand.rows);
    const u32 column = sample % 2 == 0 ? __umulhi(sample * 0x91e10da5, second_operand.rows)
                                       : row % second_operand.rows;
    FoldRow a(first_operand.source, row, params.columns);
    FoldRow b(second_operand.source, column, params.columns);
    a.find_top_scale();
    b.find_top_scale();
#pragma unroll 1
    for (int start = part * kWarpColumns; start < params.columns; start += parts * kWarpColumns) {
      const int first = start + ptx::lane() / 4 * kQuadColumns + ptx::lane() % 4 * 8;
      Octet left[kQuadBlocks];
      Octet right[kQuadBlocks];
      read(a, first_operand.source.format, first, left);
      read(b, second_operand.source.format, first, right);
      float sum = 0;
#pragma unroll
      for (int block = 0; block < kQuadBlocks; ++block)
        sum = audit.step(sum, left[block], right[block]);
      audit.error += sum / 4;
    }
    return {ptx::sum_lanes<kWarpThreads>(audit.exact),
            ptx::sum_lanes<kWarpThreads>(audit.error - audit.exact),
            ptx::sum_lanes<kWarpThreads>(audit.squares)};
  }

 private:
  static constexpr int kQuadBlocks = kQuadColumns / FoldRow::kBlock;

  // An octet of each of a quad's blocks, folded but not yet rounded.
  static TT_DEVICE void read(const FoldRow& row, Format format, int first,
                             Octet (&octets)[kQuadBlocks]) {
    with_mx_format(format, [&]<Format kFormat>() {
#pragma unroll
      for (int block = 0; block < kQuadBlocks; ++block) {
        const int column = first + block * FoldRow::kBlock;
        const float factor = power_of_two(row.power<kFormat>(row.scale_at(column)));
        octets[block] = row.codes_at<kFormat, 1>(column).decode(0, in_both_halves(factor));
      }
    });
  }

  static TT_DEVICE float2 rounded(float2 values) {
    return halves_to_floats(ptx::e4m3x2_to_f16x2(ptx::to_e4m3x4({values.x, values.y, 0, 0})));
  }

  static TT_DEVICE float cut(float value, float largest) {
    const int power = max((__float_as_int(largest) >> 23) - 127 - 13, -126);
    return truncf(value * power_of_two(-power)) * power_of_two(power);
  }

  // One instruction of the tensor cores, by four lanes.
  TT_DEVICE float step(float sum, const Octet& left, const Octet& right) {
    float products[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 a = pair_to_floats(left.pairs[i]);
      const float2 b = pair_to_floats(right.pairs[i]);
      exact += a.x * b.x + a.y * b.y;
      squares += a.x * b.x * (a.x * b.x) + a.y * b.y * (a.y * b.y);
      products[2 * i] = rounded(a).x * rounded(b).x;
      products[2 * i + 1] = rounded(a).y * rounded(b).y;
    }
    float largest = fabsf(sum);
    for (const float product : products) largest = fmaxf(largest, fabsf(product));
    largest = ptx::max_lanes<4>(largest);
    float added = 0;
    for (const float product : products) added += cut(product, largest);
    sum = cut(sum, largest) + ptx::sum_lanes<4>(added);
    return cut(sum, fabsf(sum));
  }
};

}  // namespace truetile::kernels
