// Folding, which turns MX operands into plain e4m3 for the fast route (sm90_fp8.cuh). The Fold
// kernel is that route's first pass. It folds the rows that the GEMM needs at once, a warp to a
// row, and the GEMM folds the others as it runs.
//
// The device decides whether folding was accurate enough. So the host launches all four kernels
// (fold, the FP8 GEMM, widen and the exact GEMM), and each reads the verdict. The two with nothing
// to do cost 1.4 us on an H100. The verdict and the counts lie in the call's scratch, and the first
// pass sets them, so other kernels may come between the four.
#pragma once

#include "core/decode.cuh"
#include "gemm/params.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

// MX scales are powers of two, so each can move into its block's exponents, relative to the largest
// scale of the row. That leaves e4m3 codes and one factor a row. This class is one row of an
// operand, as a warp sees it.
class FoldRow {
 public:
  static constexpr int kBlock = 32;

  TT_DEVICE FoldRow(const BlockMatrix& source, i64 row, int columns)
      : source_(source),
        codes_(source.data + row * source.row_bytes),
        scales_(source.scales + source.layout.row_offset(row)),
        columns_(columns) {}

  // Must come before all that depends on the scales.
  TT_DEVICE void find_top_scale() {
    constexpr int kLoads = 8;
#pragma unroll 1
    for (int first = 0; first < columns_; first += kLoads * kWarpThreads * kBlock) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        top_scale_ = ::max(top_scale_, scale_at(first + (i * kWarpThreads + ptx::lane()) * kBlock));
      }
    }
    top_scale_ = ptx::warp_max(top_scale_);
  }

  TT_DEVICE int top_scale() const { return top_scale_; }

  // Columns past the last get the last one's.
  TT_DEVICE int scale_at(int column) const {
    const u32 block = static_cast<u32>(min(column, columns_ - 1)) / kBlock;
    return scales_[block / 4 * source_.layout.group_bytes() + block % 4];
  }

  // Columns past the last are zero.
  template <Format kFormat, int kOctets, bool kRepacked>
  TT_DEVICE Codes<kFormat, kOctets> codes_at(int column) const {
    using Loaded = Codes<kFormat, kOctets>;
    if (column >= columns_) return {};
    return kRepacked ? Loaded::from_repacked(codes_, column) : Loaded::streamed(codes_, column);
  }

  // The power of two that folds a block of this scale: the largest code of the row's top block
  // lands in e4m3's largest binade.
  template <Format kFormat>
  TT_DEVICE int power(int scale) const {
    return scale - top_scale_ + (kFormat == Format::mxfp8 ? 0 : kFormat == Format::mxfp4 ? 6 : -7);
  }

 private:
  const BlockMatrix& source_;
  const u8* codes_;
  const u8* scales_;
  int columns_;
  int top_scale_ = 0;
};

// Half an octet as four bytes: e4m3 if it is that, and else e5m2.
template <Format kFormat>
TT_DEVICE u32 code_bytes(const u32* codes, int half) {
  return is_fp4(kFormat) ? e2m1x4_to_e5m2x4(codes[0] >> 16 * half) : codes[half];
}

template <Format kFormat>
TT_DEVICE u32 halves_of(u32 bytes, int pair) {
  const u16 codes = ptx::half_of(bytes, pair);
  return kFormat == Format::mxfp8 ? ptx::e4m3x2_to_f16x2(codes) : e5m2x2_to_f16x2(codes);
}

// How a warp folds a row, and judges what that loses.
class RowFolding {
 public:
  // Returns whether the row folds well.
  template <bool kMayReorder = false>
  static TT_DEVICE bool fold(const FoldParams& params, OperandRow row) {
    const FoldedOperand& operand = params.operands[row.side];
    bool folds_well;
    with_mx_format(operand.source.format, [&]<Format kFormat>() {
      folds_well = can_repack(kFormat) && operand.source.repacked
                       ? fold<kFormat, true, kMayReorder>(operand, row.index, params.columns)
                       : fold<kFormat, false, kMayReorder>(operand, row.index, params.columns);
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
    const auto greater = ptx::larger_magnitude<Element::float16>;
    const u32 factor =
        ptx::pack<Element::float16>(ptx::power_of_two(power), ptx::power_of_two(power));
    u32 words[4];
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 bytes = code_bytes<kFormat>(codes.words[i / 2], i % 2);
      const u32 low = halves_of<kFormat>(bytes, 0);
      const u32 high = halves_of<kFormat>(bytes, 1);
      largest = i == 0 ? greater(low, high) : greater(largest, greater(low, high));
      words[i] =
          ptx::f16x4_to_e4m3x4(ptx::multiply_f16x2(low, factor), ptx::multiply_f16x2(high, factor));
      if (i == sampled) loss.count(bytes, words[i]);
    }
    largest = greater(largest, ptx::exchange(largest, 1));
    const int bits = greater(largest, largest << 16) >> 16 & 0x7fff;
    constexpr int kInfinity = 0x7c00;
    constexpr int kTopExponent = 15 + 8;  // of e4m3's largest binade, in float16
    const int depth = bits >= kInfinity ? kMostDepth + 1 : kTopExponent - (bits >> 10) - power;
    if (bits != 0) loss.depth = ::max(loss.depth, depth);
    const float top = ptx::widen(bits, Element::float16) * ptx::power_of_two(power);
    loss.squares = fmaf(top, top, loss.squares);
    return {words[0], words[1], words[2], words[3]};
  }

  // Of a block that two lanes hold. The first gets the even columns and the second the odd ones:
  // those of each word of repacked FP4 together.
  static TT_DEVICE uint4 as_repacked(uint4 half) {
    const bool second = ptx::lane() % 2 != 0;
    const auto sorted = [](u32 first_four, u32 next_four, bool odd) {
      return ptx::pick_bytes(first_four, next_four, odd ? 0x7531 : 0x6420);
    };
    const u32 own[] = {sorted(half.x, half.y, second), sorted(half.z, half.w, second)};
    const u32 other[] = {ptx::exchange(sorted(half.x, half.y, !second), 1),
                         ptx::exchange(sorted(half.z, half.w, !second), 1)};
    const auto word = [&](u32 picks, bool upper) {
      return ptx::pick_bytes(ptx::pick_bytes(own[0], own[1], picks),
                             ptx::pick_bytes(other[0], other[1], picks),
                             (second ? 0x1054 : 0x5410) + (upper ? 0x2222 : 0));
    };
    return {word(0x5140, false), word(0x5140, true), word(0x7362, false), word(0x7362, true)};
  }

  template <Format kFormat, bool kRepacked, bool kMayReorder>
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
        codes[i] = row.codes_at<kFormat, 2, kRepacked>(first + i * kWarpColumns);
        scales[i] = row.scale_at(first + i * kWarpColumns);
      }
      if (start == 0) row.find_top_scale();  // here, so that all loads wait together
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        uint4 folded = fold_half_block(codes[i], row.power<kFormat>(scales[i]), i, loss);
        if (kMayReorder && operand.as_repacked) folded = as_repacked(folded);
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

class Fold {
 public:
  static TT_DEVICE void run(const FoldParams& params) {
    __shared__ u32 rows_taken;
    __shared__ u32 refused;
    if (threadIdx.x == 0) rows_taken = refused = 0;
    __syncthreads();
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (blockIdx.x == 0) reset_progress(params);

    while (true) {
      const u32 taken = ptx::uniform(ptx::lane() == 0 ? atomicAdd(&rows_taken, 1) : 0);
      const u32 place = taken * gridDim.x + blockIdx.x;
      if (place >= params.early_rows) break;
      if (!RowFolding::fold<true>(params, params.row_at(place)) && ptx::lane() == 0)
        atomicOr(&refused, 1);
    }

    __syncthreads();
    if (threadIdx.x == 0) params.reports[blockIdx.x] = refused;
  }

 private:
  static TT_DEVICE void reset_progress(const FoldParams& params) {
    if (threadIdx.x == 0)
      *params.late = {.next_place = params.early_rows,
                      .rows_left = params.rows() - params.early_rows + params.judges};
    for (int side = 0; side < 2; ++side) {
      const FoldedOperand& operand = params.operands[side];
      const int first_late = params.early_rows_of(side);
      for (int panel = threadIdx.x; panel < ceil_div(operand.rows, kFoldPanelRows);
           panel += kFoldThreads) {
        const int first = panel * kFoldPanelRows;
        const int end = first + min(kFoldPanelRows, operand.rows - first);
        operand.rows_left[panel] = max(end - max(first, first_late), 0);
      }
    }
  }
};

// The verdict says whether the GEMM of the folded operands is accurate enough to keep. Every kernel
// of the fast route asks for itself. The GEMM goes by the first pass, and those after it by all
// rows. A whole warp calls these.
TT_DEVICE bool early_rows_fold_well(const FoldReports& reports) {
  constexpr int kLoads = 5;  // all at once, for up to 160 reports
  u32 refused = 0;
#pragma unroll 1
  for (int first = 0; first < reports.count; first += kLoads * kWarpThreads) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = first + i * kWarpThreads + ptx::lane();
      refused |= index < reports.count ? __ldcg(reports.data + index) : 0;
    }
  }
  return !ptx::any_lane(refused != 0);
}

// For the kernels that follow the FP8 GEMM. They start only once all its CTAs have, and have waited
// for the reports, so they keep no CTA from the rows that they wait for. If they have nothing to do
// they leave once all is folded, but for one thread that keeps the stream in order.
TT_DEVICE bool leaves_to_fast_route(const FoldReports& reports) {
  if (reports.data == nullptr) return false;
  ptx::let_next_grid_launch();
  const bool all_folded = ptx::any_lane(ptx::load_acquire(&reports.late->rows_left) == 0);
  if (!all_folded) {
    if (!early_rows_fold_well(reports)) return false;  // and so no more will be
    ptx::wait_for_zero(&reports.late->rows_left);
  }
  __syncwarp();
  const u32 late_refused = __ldcg(&reports.late->refused);
  if (!early_rows_fold_well(reports) || ptx::any_lane(late_refused != 0)) return false;
  if (blockIdx.x == 0 && threadIdx.x == 0) ptx::wait_for_previous_grid();
  return true;
}

}  // namespace truetile::kernels
