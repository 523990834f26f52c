// The first pass of the fast route. A warp folds a row at a time (fold_row.cuh). The pass also
// gathers what fold_verdict.cuh decides on: how far blocks lie below their rows' tops, and audits
// of a sample of the product's elements (fold_audit.cuh).
#pragma once

#include "common/fold_audit.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class Fold {
 public:
  static TT_DEVICE void run(const FoldParams& params) {
    __shared__ u32 rows_taken;
    __shared__ u32 depths[2];
    __shared__ Audit audits[kAuditsPerBlock][kAuditWarps];
    if (threadIdx.x == 0) rows_taken = depths[0] = depths[1] = 0;
    __syncthreads();
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();

    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    const int sample = warp % kAuditsPerBlock;
    const int part = warp / kAuditsPerBlock;
    audits[sample][part] =
        Audit::of(params, blockIdx.x * kAuditsPerBlock + sample, part, kAuditWarps);

    while (true) {
      const u32 taken = ptx::uniform(ptx::lane() == 0 ? atomicAdd(&rows_taken, 1) : 0);
      u32 row = taken * gridDim.x + blockIdx.x;
      const int side = row >= params.operands[0].rows;
      if (side == 1) row -= params.operands[0].rows;
      if (row >= params.operands[side].rows) break;
      with_mx_format(params.operands[side].source.format, [&]<Format kFormat>() {
        const u32 depth = fold<kFormat>(params.operands[side], row, params.columns);
        if (ptx::lane() == 0) atomicMax(&depths[side], depth);
      });
    }

    __syncthreads();
    if (threadIdx.x != 0) return;
    FoldReport report = {{static_cast<u16>(depths[0]), static_cast<u16>(depths[1])}, 0};
    for (const auto& parts : audits) {
      Audit whole = {};
      for (const Audit& audit : parts) whole.add(audit);
      report.squared_error += whole.squared_relative_error();
    }
    params.reports[blockIdx.x] = report;
  }

 private:
  static constexpr int kAuditWarps = kFoldThreads / kWarpThreads / kAuditsPerBlock;
  static constexpr int kNoBlock = -1;       // the depth of zeros
  static constexpr int kUnfoldable = 1000;  // and of what must take the exact route

  // Two rows' factors within this range leave float32 room for the sum of codes and for alpha.
  static constexpr int kMostTopPower = 44;

  // Folds half a block, whose other half is the next lane's. Returns the block's depth.
  template <Format kFormat>
  static TT_DEVICE int fold_half_block(const Codes<kFormat, 2>& codes, int power, uint4& folded) {
    const auto larger = ptx::larger_magnitude<Element::float16>;
    const u32 factor = ptx::pack<Element::float16>(power_of_two(power), power_of_two(power));
    u32 words[4];
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 low = halves_of<kFormat>(codes.words[i / 2], i % 2 * 2);
      const u32 high = halves_of<kFormat>(codes.words[i / 2], i % 2 * 2 + 1);
      largest = i == 0 ? larger(low, high) : larger(largest, larger(low, high));
      words[i] =
          ptx::f16x4_to_e4m3x4(ptx::multiply_f16x2(low, factor), ptx::multiply_f16x2(high, factor));
    }
    folded = {words[0], words[1], words[2], words[3]};
    largest = larger(largest, ptx::exchange(largest, 1));
    const int bits = larger(largest, largest << 16) >> 16 & 0x7fff;
    constexpr int kInfinity = 0x7c00;
    constexpr int kTopExponent = 15 + 8;  // of e4m3's largest binade, in float16
    return bits == 0           ? kNoBlock
           : bits >= kInfinity ? kUnfoldable
                               : kTopExponent - (bits >> 10) - power;
  }

  // Returns the depth of the row's deepest block.
  template <Format kFormat>
  static TT_DEVICE u32 fold(const FoldedOperand& operand, i64 index, int columns) {
    constexpr int kLaneColumns = FoldRow::kBlock / 2;
    constexpr int kWarpColumns = kWarpThreads * kLaneColumns;
    constexpr int kLoads = 4;
    FoldRow row(operand.source, index, columns);
    u8* const destination = operand.codes + index * columns;
    int depth = kNoBlock;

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
        uint4 folded;
        depth = max(depth, fold_half_block(codes[i], row.power<kFormat>(scales[i]), folded));
        const int column = first + i * kWarpColumns;
        if (column < columns) *reinterpret_cast<uint4*>(destination + column) = folded;
      }
    }

    constexpr int kBias = 127;
    if (ptx::lane() == 0) operand.factors[index] = power_of_two(-row.power<kFormat>(kBias));
    const bool in_range = depth == kNoBlock ? row.top_scale() <= kBias + kMostTopPower
                                            : abs(row.top_scale() - kBias) <= kMostTopPower;
    return ptx::warp_max(in_range ? max(depth, 0) : kUnfoldable);
  }
};

}  // namespace truetile::kernels
