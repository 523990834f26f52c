// How a warp folds a row (fold_row.cuh), and judges what that loses.
#pragma once

#include "common/fold.hpp"
#include "common/fold_row.cuh"

namespace truetile::kernels {

class Folder {
 public:
  // Returns whether the row folds well.
  static TT_DEVICE bool fold(const FoldParams& params, OperandRow row) {
    const FoldedOperand& operand = params.operands[row.side];
    bool folds_well;
    with_mx_format(operand.source.format, [&]<Format kFormat>() {
      folds_well = fold<kFormat>(operand, row.index, params.columns);
    });
    return folds_well;
  }

 private:
  // A block this many binades below its row's top keeps an error under 1e-3 of its own size, so it
  // cannot matter how large the other operand is there.
  static constexpr int kMostDepth = 10;

  // Values that land below e4m3's normal range lose bits, however large their block's largest is.
  // One in this many of a row's values that are not zero may.
  static constexpr int kValuesPerSubnormal = 16;

  // Two rows' factors within this range leave float32 room for the sum of codes and for alpha.
  static constexpr int kMostTopPower = 44;

  // What a lane has seen of a row.
  struct Loss {
    static constexpr int kNoBlock = -1;

    int depth = kNoBlock;  // of the deepest block that is not zero
    int values = 0;        // that were counted and are not zero
    int subnormal = 0;
    float squares = 0;  // of each block's largest folded value

    TT_DEVICE void count(u32 source, u32 folded) {
      constexpr u32 kLowBits = 0x7f7f7f7f;
      const u32 nonzero = (source & kLowBits) + kLowBits & ~kLowBits;
      const u32 normal = (folded & 0x78787878) + kLowBits;
      values += __popc(nonzero);
      subnormal += __popc(nonzero & ~normal);
    }
  };

  // The block's other half is the next lane's. Only the `sampled`th word's values are counted.
  template <Format kFormat>
  static TT_DEVICE uint4 fold_half_block(const Codes<kFormat, 2>& codes, int power, int sampled,
                                         Loss& loss) {
    const auto larger = ptx::larger_magnitude<Element::float16>;
    const u32 factor =
        ptx::pack<Element::float16>(ptx::power_of_two(power), ptx::power_of_two(power));
    u32 words[4];
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 bytes = bytes_of<kFormat>(codes.words[i / 2], i % 2);
      const u32 low = halves_of<kFormat>(bytes, 0);
      const u32 high = halves_of<kFormat>(bytes, 1);
      largest = i == 0 ? larger(low, high) : larger(largest, larger(low, high));
      words[i] =
          ptx::f16x4_to_e4m3x4(ptx::multiply_f16x2(low, factor), ptx::multiply_f16x2(high, factor));
      if (i == sampled) loss.count(bytes, words[i]);
    }
    largest = larger(largest, ptx::exchange(largest, 1));
    const int bits = larger(largest, largest << 16) >> 16 & 0x7fff;
    constexpr int kInfinity = 0x7c00;
    constexpr int kTopExponent = 15 + 8;  // of e4m3's largest binade, in float16
    const int depth = bits >= kInfinity ? kMostDepth + 1 : kTopExponent - (bits >> 10) - power;
    if (bits != 0) loss.depth = max(loss.depth, depth);
    const float top = ptx::widen(bits, Element::float16) * ptx::power_of_two(power);
    loss.squares = fmaf(top, top, loss.squares);
    return {words[0], words[1], words[2], words[3]};
  }

  template <Format kFormat>
  static TT_DEVICE bool fold(const FoldedOperand& operand, i64 index, int columns) {
    constexpr int kLaneColumns = FoldRow::kBlock / 2;
    constexpr int kWarpColumns = kWarpThreads * kLaneColumns;
    constexpr int kLoads = 4;
    FoldRow row(operand.source, index, columns);
    u8* const destination = operand.codes + index * columns;
    Loss loss;

#pragma unroll 1
    for (int start = 0; start < columns; start += kLoads * kWarpColumns) {
      const int first = start + ptx::lane() * kLaneColumns;
      Codes<kFormat, 2> codes[kLoads];
      int scales[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        codes[i] = row.codes_at<kFormat, 2>(first + i * kWarpColumns);
        scales[i] = row.scale_at(first + i * kWarpColumns);
      }
      if (start == 0) row.find_top_scale();  // here, so that all loads wait together
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint4 folded = fold_half_block(codes[i], row.power<kFormat>(scales[i]), i, loss);
        const int column = first + i * kWarpColumns;
        if (column < columns) *reinterpret_cast<uint4*>(destination + column) = folded;
      }
    }

    constexpr int kBias = 127;
    if (ptx::lane() == 0) operand.factors[index] = ptx::power_of_two(-row.power<kFormat>(kBias));
    const int top_power = row.top_scale() - kBias;
    const bool in_range =
        top_power <= kMostTopPower && (top_power >= -kMostTopPower || loss.depth == Loss::kNoBlock);
    const int values = ptx::warp_sum(loss.values);
    const bool few_subnormal = ptx::warp_sum(loss.subnormal) <= values / kValuesPerSubnormal;
    // Folding moves a value by at most 2^-10, and so a row by 2^-10 of its norm if its mean square
    // is at least 1. Two lanes have counted each block.
    const float squares = ptx::sum_lanes<kWarpThreads>(loss.squares) / 2;
    const bool keeps_norm = squares >= columns || loss.depth == Loss::kNoBlock;
    return !ptx::any_lane(!(few_subnormal && loss.depth <= kMostDepth && in_range && keeps_norm));
  }
};

}  // namespace truetile::kernels
