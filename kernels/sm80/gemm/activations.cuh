// The widened activations of the portable product, a step at a time, for the warps that share them.
//
// Of two terms, the second lies eight rows below the first, so that one lane holds both sums.
// Rows past the last token are not copied: they hold anything, and reach only their own sums.
#pragma once

#include "common/swizzled_tile.cuh"
#include "ptx/copy.cuh"
#include "sm80/gemm/config.hpp"

namespace truetile::kernels::sm80 {

// It loads every `kStride`th step.
template <int kTokens, int kStride>
class GemmActivations {
 public:
  using Tile = SwizzledTile<kTokens, kStepDepth>;
  using Stages = Tile[kActivationStages];

  // `thread` counts among the 2 * kTokens that share the stages.
  TT_DEVICE GemmActivations(const GemmParams& params, Stages& stages, int first_token,
                            int first_step, int thread)
      : params_(params) {
    const int band = thread / 16;
    const int column = thread % 16 * 8;
    const int token = first_token + 8 * (params.two_terms ? band / 2 : band);
    const i64 row = token + (params.two_terms ? i64{band % 2} * params.result.tokens : 0);
    source_ =
        params.activations + row * row_bytes() + (first_step * kStepDepth + column) * kElementBytes;
    destination_ = stages[0].address() + Tile::offset(8 * band, column);
    rows_ = params.result.tokens - token;
    read_address_ = stages[0].slice_address(0, 0, ptx::lane());
  }

  // A thread copies one chunk of each row in a band of eight.
  TT_DEVICE void start_load(int stage, int step) {
    const u32 destination = destination_ + stage * Tile::kBytes;
    const int rows = step < params_.steps ? rows_ : 0;
    const u8* source = source_;
#pragma unroll
    for (int row = 0; row < 8; ++row, source += row_bytes()) {
      ptx::pin(source);
      if (row < rows)
        ptx::copy_chunk((destination ^ 16 * row) + row * Tile::kRowBytes, source, true);
    }
    source_ += kStride * kStepBytes;
  }

  // The left operand of mma for the 16 rows of `tile` and the 16 columns of `slice`.
  TT_DEVICE void read(u32 (&operand)[4], int stage, int tile, int slice) const {
    const typename Tile::Place place = {read_address_ + stage * Tile::kBytes};
    ptx::load_matrices(operand,
                       place.further(slice * kMmaDepth) + Tile::row_offset(tile * kWarpRows));
  }

 private:
  static constexpr int kStepBytes = kStepDepth * kElementBytes;

  TT_DEVICE i64 row_bytes() const { return i64{params_.steps} * kStepBytes; }

  const GemmParams& params_;
  const u8* source_;  // of the next copy
  u32 destination_;
  int rows_;
  u32 read_address_;
};

}  // namespace truetile::kernels::sm80
