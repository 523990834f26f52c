// MX scales are powers of two, so each can move into its block's exponents, relative to the largest
// scale of the row. That leaves e4m3 codes and one factor a row.
#pragma once

#include "common/decode.cuh"

namespace truetile::kernels {

// One row of an operand, as a warp sees it.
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
        top_scale_ = max(top_scale_, scale_at(first + (i * kWarpThreads + ptx::lane()) * kBlock));
      }
    }
    top_scale_ = ptx::warp_max(top_scale_);
  }

  TT_DEVICE int top_scale() const { return top_scale_; }

  // Columns past the last get the last one's.
  TT_DEVICE int scale_at(int column) const {
    const u32 block = static_cast<u32>(smaller(column, columns_ - 1)) / kBlock;
    return scales_[block / 4 * source_.layout.group_bytes() + block % 4];
  }

  // Columns past the last are zero.
  template <Format kFormat, int kOctets>
  TT_DEVICE Codes<kFormat, kOctets> codes_at(int column) const {
    return column < columns_ ? Codes<kFormat, kOctets>::streamed(codes_, column)
                             : Codes<kFormat, kOctets>{};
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
TT_DEVICE u32 bytes_of(const u32* codes, int half) {
  return is_fp4(kFormat) ? e2m1x4_to_e5m2x4(codes[0] >> 16 * half) : codes[half];
}

template <Format kFormat>
TT_DEVICE u32 halves_of(u32 bytes, int pair) {
  const u16 codes = ptx::half_of(bytes, pair);
  return kFormat == Format::mxfp8 ? ptx::e4m3x2_to_f16x2(codes) : e5m2x2_to_f16x2(codes);
}

}  // namespace truetile::kernels
