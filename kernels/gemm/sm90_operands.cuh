// Quantised rows in shared memory, a step of 128 columns at a time. TMA brings the codes. A row of
// scales can start at any byte, and repacking them would need scratch in proportion to the weights,
// so cp.async copies them in aligned words, as [word][row].
#pragma once

#include "core/decode.cuh"
#include "core/sm90_tile.cuh"
#include "gemm/params.hpp"

namespace truetile::kernels::sm90 {

// One row's scales in global memory.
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

  // `kInner` promises that the word lies wholly within the row, if that exists.
  template <bool kInner>
  TT_DEVICE void start_copy(u32& destination, const BlockMatrix& matrix, int word) const {
    const u8* const source = words_ + i64{word} * matrix.layout.group_bytes();
    const int bytes = kInner ? min(end_, 4) : clamp(end_ - 4 * word, 0, 4);
    if (kInner || static_cast<u32>(reinterpret_cast<u64>(source)) != matrix.cut_scale_word) {
      return ptx::copy_word(&destination, source, bytes);
    }
    // A copy reads its whole word, and the end of this one is outside the tensor.
    u32 scales = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) scales |= i < bytes ? source[i] << 8 * i : 0;
    destination = scales;
    __threadfence_block();
  }

 private:
  const u8* words_;
  int end_;
};

// The same for float32 scales, of which a step has one.
class FloatScaleRow {
 public:
  FloatScaleRow() = default;

  // A row without `blocks` is not read, and its scales arrive as zeros.
  TT_DEVICE FloatScaleRow(const BlockMatrix& matrix, int row, int blocks)
      : first_(matrix.float_scale(blocks == 0 ? 0 : row, 0)), bytes_(blocks == 0 ? 0 : 4) {}

  TT_DEVICE void start_copy(void* destination, const BlockMatrix& matrix, int step) const {
    ptx::copy_word(destination, first_ + step * matrix.float_layout.block_stride, bytes_);
  }

  // Of four steps, which are contiguous and aligned.
  TT_DEVICE void start_copies(float4& destination, int step) const {
    ptx::copy_chunk(ptx::shared_address(&destination), first_ + step, bytes_ > 0);
  }

 private:
  const float* first_;
  int bytes_;
};

template <Format kFormat>
using ScaleRowOf = conditional_t<has_float_scales(kFormat), FloatScaleRow, ScaleRow>;

// The offset in a stage of `kRows` of a row's scale for the step's `block`. The row holds a
// `feature`, of which only the last bits matter.
template <int kRows>
TT_DEVICE u32 scale_place(const BlockMatrix& matrix, int row, int feature, int block) {
  const u32 byte = ScaleRow::skew(matrix, feature) + block;
  return (byte / 4 * kRows + row) * 4 + byte % 4;
}

// Starts to copy a step's scales of the thread's rows, which are spread evenly over the stage.
template <Format kFormat, int kThreadRows, int kRows>
TT_DEVICE void start_copies(const BlockMatrix& matrix, int blocks,
                            const ScaleRow (&rows)[kThreadRows], int step,
                            u32 (&stage)[scale_words(kFormat)][kRows], int first_row) {
  constexpr int kWholeWords = scale_words(kFormat) - 1;
  const auto copy = [&]<bool kInner>() {
#pragma unroll
    for (int word = 0; word <= kWholeWords; ++word) {
      if (word == kWholeWords && !ScaleRow::any_skew(matrix)) break;
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        rows[i].template start_copy<kInner>(stage[word][first_row + i * kRows / kThreadRows],
                                            matrix, step * kWholeWords + word);
      }
    }
  };
  if (4 * (step + 1) * kWholeWords + (ScaleRow::any_skew(matrix) ? 4 : 0) <= blocks) {
    copy.template operator()<true>();
  } else {
    copy.template operator()<false>();
  }
  __syncwarp();
}

template <Format kFormat, int kThreadRows, int kRows>
TT_DEVICE void start_copies(const BlockMatrix& matrix, int /*blocks*/,
                            const FloatScaleRow (&rows)[kThreadRows], int step,
                            u32 (&stage)[1][kRows], int first_row) {
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i)
    rows[i].start_copy(&stage[0][first_row + i * kRows / kThreadRows], matrix, step);
}

// What a lane holds of one row in a step: 32 consecutive values.
template <Format kFormat, bool kRepacked>
struct PackedBlock {
  static constexpr int kOctets = 4;
  static constexpr int kScales = scale_words(kFormat) - 1;

  using Decode = Decoder<kFormat>;

  // Of the octets that cost least.
  static constexpr bool kInterleaves = Decode::kInterleaves && !kRepacked;

  u32 codes[kOctets * Decode::kWords];
  u32 scales[max(kScales, 1)] = {};

  template <bool kInterleaved = kInterleaves>
  TT_DEVICE Octet octet(int index) const {
    if (kRepacked) return quick_octet(index);
    return Decode::template octet<kInterleaved>(codes + index * Decode::kWords,
                                                Decode::scale(scale(index)));
  }

  // It leaves out the whole of a float32 scale.
  TT_DEVICE Octet quick_octet(int index, float gain = Decode::kMostGain) const {
    if (has_float_scales(kFormat)) return Decode::unscaled_octet(codes + index * Decode::kWords);
    return tiny_octet(index).times(Decode::quick_scale(scale(index), gain));
  }

 private:
  TT_DEVICE u32 scale(int octet) const { return scales[octet * kScales / kOctets]; }

  TT_DEVICE Octet tiny_octet(int index) const {
    const auto pair = [&](int lane) {
      const u32 last = codes[lane + 4 * (Decode::kWords - 1)];
      return (is_fp4(kFormat) ? Decode::tiny_octet(last) : Decode::tiny_octet(codes[lane], last))
          .pairs[index];
    };
    return kRepacked ? Octet{{pair(0), pair(1), pair(2), pair(3)}}
                     : Decode::tiny_octet(codes[index]);
  }
};

// Reads a lane's blocks from stages of `kRows`.
template <Format kFormat, int kRows, bool kRepacked = false>
class BlockReader {
 public:
  using Block = PackedBlock<kFormat, kRepacked>;
  using Tile = SmemTile<info_of(kFormat).element, kRows, kStepDepth>;
  using Scales = u32[scale_words(kFormat)][kRows];

  // Stages start on a multiple of eight rows of the matrix.
  TT_DEVICE BlockReader(const BlockMatrix& matrix, int row) {
    const int quarter = ptx::fresh_lane() % 4;
    codes_ = Tile::swizzled(row * Tile::kRowBytes + quarter * Tile::kRowBytes / 4);
#pragma unroll
    for (int i = 0; i < Block::kScales; ++i) {
      scales_[i] = scale_place<kRows>(matrix, row, row, quarter * Block::kScales + i);
      ptx::pin(scales_[i]);
    }
    if (has_float_scales(kFormat)) scales_[0] = row;
    ptx::pin(codes_);
  }

  // `further` is a multiple of eight rows.
  TT_DEVICE Block read(const Tile& tile, const Scales& scales, int further) const {
    Block block;
#pragma unroll
    for (int i = 0; i < Decoder<kFormat>::kWords; ++i) {
      ptx::load_four_words(block.codes + 4 * i,
                           tile.address() + (codes_ ^ 16 * i) + further * Tile::kRowBytes);
    }
#pragma unroll
    for (int i = 0; i < Block::kScales; ++i) {
      block.scales[i] = reinterpret_cast<const u8*>(scales)[scales_[i] + further * sizeof(u32)];
    }
    if (has_float_scales(kFormat)) block.scales[0] = scales[0][scales_[0] + further];
    return block;
  }

 private:
  u32 codes_;  // offsets within a stage
  u32 scales_[max(Block::kScales, 1)];
};

}  // namespace truetile::kernels::sm90
