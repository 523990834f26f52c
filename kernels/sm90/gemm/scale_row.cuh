// Brings a row's scales to shared memory. The rows are too short and too odd for TMA, so they are
// copied in aligned words: group g of four scales is word g, give or take the row's skew.
#pragma once

#include "common/block_format.hpp"
#include "ptx/tma.cuh"

namespace truetile::kernels::sm90 {

class ScaleRow {
 public:
  // How far into its first word the row starts. Rows eight apart have the same skew.
  static TT_DEVICE u32 skew(const BlockMatrix& matrix, int row) {
    const u32 row_bytes = matrix.layout.swizzled ? 0 : matrix.layout.row_bytes;
    return (static_cast<u32>(reinterpret_cast<u64>(matrix.scales)) + row * row_bytes) % 4;
  }

  static TT_DEVICE bool any_skew(const BlockMatrix& matrix) {
    return (skew(matrix, 0) | skew(matrix, 1)) != 0;
  }

  ScaleRow() = default;

  // Scales past `blocks`, such as the swizzled layout's padding, are not read and arrive as zeros.
  TT_DEVICE ScaleRow(const BlockMatrix& matrix, int row, int blocks)
      : words_(matrix.scales + matrix.layout.row_offset(row) - skew(matrix, row)),
        end_(blocks == 0 ? 0 : skew(matrix, row) + blocks) {
    ptx::pin(words_);
    ptx::pin(end_);
  }

  TT_DEVICE void start_copy(u32& word, const ScaleLayout& layout, int group) const {
    ptx::copy_word(&word, words_ + i64{group} * layout.group_bytes(), clamped(end_ - 4 * group, 0, 4));
  }

 private:
  const u8* words_;
  int end_;
};

// Where scale `index` of a stage lies, in words that are laid out as [word][kRows].
template <int kRows>
TT_DEVICE u32 scale_offset(int row, u32 index) {
  return (index / 4 * kRows + row) * 4 + index % 4;
}

}  // namespace truetile::kernels::sm90
