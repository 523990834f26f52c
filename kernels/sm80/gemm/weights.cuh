// One warp's 32 features of the portable product, a step at a time. The codes pass through a buffer
// of the warp's own. Scales go straight to registers, a byte at a time, since a row of them can
// start and end anywhere.
//
// Column c of the warp's mma tile j is feature 8 (c / 2) + 2 j + c % 2, so that each lane ends up
// with the sums of eight neighbouring features.
#pragma once

#include "common/decode.cuh"
#include "ptx/copy.cuh"
#include "sm80/gemm/config.hpp"

namespace truetile::kernels::sm80 {

inline constexpr int kFeatureTiles = kWarpFeatures / 8;

// It loads every `kStride`th step.
template <Format kFormat, int kStride>
class GemmWeights {
  using Decode = Decoder<kFormat>;

  static constexpr int kRowBytes = step_bytes(kFormat);
  static constexpr int kOctets = 4;                                  // of a row, in one lane
  static constexpr int kScales = 8 * kOctets / block_size(kFormat);  // likewise
  static constexpr int kCopies = kRowBytes / 16;                     // by each lane in a step

 public:
  struct alignas(128) Buffer {
    u8 codes[kWarpFeatures * kRowBytes];
  };

  TT_DEVICE GemmWeights(const GemmParams& params, Buffer& buffer, int first_feature, int first_step)
      : params_(params) {
    const BlockMatrix& matrix = params.weights;
    const int lane = ptx::lane();
    const int features = params.result.features - first_feature;
    const u32 start = ptx::shared_address(&buffer);

    const int copy_row = lane / kCopies;
    const int chunk = first_step * kCopies + lane % kCopies;
    source_ = matrix.data + (first_feature + copy_row) * matrix.row_bytes + 16 * chunk;
    destination_ = start + offset(copy_row, lane % kCopies);
    copy_rows_ = features - copy_row;
    columns_ = params.columns - chunk * 16 * elements_per_byte(kFormat);

    const int read_row = lane / 8 * 8 + lane / 4 % 2;
    const int block = (4 * first_step + lane % 4) * kScales;
    read_address_ = start + offset(read_row, lane % 4 * Decode::kWords);
    scale_source_ = matrix.scales + matrix.layout.offset(first_feature + read_row, block);
    scale_rows_ = features - read_row;
    blocks_ = params.scale_blocks - block;
  }

  // Codes outside the matrix arrive as zeros.
  TT_DEVICE void start_load() {
    constexpr int kRows = kWarpFeatures / kCopies;
    const int rows = columns_ > 0 ? copy_rows_ : 0;
    const u8* source = source_;
#pragma unroll
    for (int row = 0; row < kWarpFeatures; row += kRows) {
      ptx::pin(source);
      ptx::copy_chunk(destination_ + row * kRowBytes, source, row < rows);
      source += kRows * params_.weights.row_bytes;
    }
    source_ += kStride * kRowBytes;
    columns_ -= kStride * kStepDepth;
    start_scales();
  }

  // Moves the step that has landed into registers.
  TT_DEVICE void take() {
#pragma unroll
    for (int tile = 0; tile < kFeatureTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Decode::kWords; ++i) {
        ptx::load_four_words(codes_[tile] + 4 * i, (read_address_ ^ 16 * i) + 2 * tile * kRowBytes);
      }
#pragma unroll
      for (int i = 0; i < kScales; ++i) scales_[tile][i] = Decode::scale(next_scales_[tile][i]);
    }
  }

  TT_DEVICE Octet octet(int tile, int index) const {
    return Decode::octet(codes_[tile] + index * Decode::kWords,
                         scales_[tile][index * kScales / kOctets]);
  }

 private:
  // Scales outside the matrix, such as the swizzled layout's padding, are not read.
  TT_DEVICE void start_scales() {
    const ScaleLayout& layout = params_.weights.layout;
    // NVFP4 has an even number of blocks, so a lane has both of its own or neither.
    const int rows = blocks_ > 0 ? scale_rows_ : 0;
    const u8* source = scale_source_;
#pragma unroll
    for (int tile = 0; tile < kFeatureTiles; ++tile, source += layout.row_offset(2)) {
      ptx::pin(source);
#pragma unroll
      for (int i = 0; i < kScales; ++i) next_scales_[tile][i] = 2 * tile < rows ? source[i] : 0;
    }
    scale_source_ += kStride * kScales * layout.group_bytes();
    blocks_ -= kStride * kScales * 4;
  }

  // Eight lanes read every other chunk of two FP8 rows, so odd rows swap theirs.
  static TT_DEVICE u32 offset(int row, int chunk) {
    return row * kRowBytes + 16 * (chunk ^ row % Decode::kWords);
  }

  const GemmParams& params_;

  // Copies of the sources are pinned, so that no register is kept for each row's address.
  // The counts are of what lies from the lane's first row, or its next column or block, on.
  const u8* source_;
  u32 destination_;
  int copy_rows_;
  int columns_;
  u32 read_address_;
  const u8* scale_source_;
  int scale_rows_;
  int blocks_;

  u32 codes_[kFeatureTiles][kOctets * Decode::kWords];
  u32 scales_[kFeatureTiles][kScales];
  u32 next_scales_[kFeatureTiles][kScales];
};

}  // namespace truetile::kernels::sm80
