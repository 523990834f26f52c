// What the host and the kernels of the block-scaled GEMM agree on. "Features" are the rows of the
// weights, and "tokens" those of the activations.
#pragma once

#include "core/format.hpp"
#include "core/params.hpp"
#include "core/types.hpp"

namespace truetile::kernels {

// The (tokens, features) result of a GEMM: sum * alpha * factors + bias.
struct GemmResult {
  void* data;
  i64 row_stride;
  Element element;
  int tokens;
  int features;
  float alpha;
  const float* factors[3];  // each 1 if null
  HeadTable bias;           // with a "head" for each feature
};

inline constexpr int kFoldThreads = 1024;
inline constexpr int kFoldPanelRows = 256;  // the GEMM waits for this many at a time

// The state of the rows that are folded under the GEMM.
struct LateRows {
  u32 next_place;
  u32 rows_left;
  u32 refused;  // nonzero if one of them folds badly
};

// Absent where nothing was folded.
struct FoldReports {
  u32* data = nullptr;
  int count = 0;
  LateRows* late = nullptr;
};

struct FoldedOperand {
  BlockMatrix source;
  u8* codes;       // e4m3, contiguous
  float* factors;  // one for each row
  u32* rows_left;  // to fold, in each panel
  int rows;
};

struct OperandRow {
  int side;
  u32 index;
};

// Rows have places in the order in which the GEMM needs them: the tokens of its first group of
// tiles, every feature, and the other tokens.
struct FoldParams {
  FoldedOperand operands[2];  // tokens and features
  u32* reports;               // from each CTA of the first pass: nonzero if a row folds badly
  LateRows* late;
  int columns;
  u32 leading_tokens;
  u32 early_rows;  // which the first pass folds

  constexpr u32 features() const { return operands[1].rows; }
  constexpr u32 rows() const { return operands[0].rows + features(); }

  constexpr OperandRow row_at(u32 place) const {
    if (place < leading_tokens) return {0, place};
    if (place < leading_tokens + features()) return {1, place - leading_tokens};
    return {0, place - features()};
  }

  constexpr u32 early_rows_of(int side) const {
    const u32 early_features = min(early_rows - min(early_rows, leading_tokens), features());
    return side == 1 ? early_features : early_rows - early_features;
  }
};

inline constexpr int kWidenThreads = 256;
inline constexpr int kWidenSpan = 1024;  // the columns that a warp takes at a time
inline constexpr int kStepDepth = 128;   // the K of one step of a GEMM

// Of one row in one step.
constexpr int step_bytes(Format format) { return kStepDepth / elements_per_byte(format); }
inline constexpr int kWidenedStepBytes = bytes_of(Element::bfloat16, kStepDepth);

struct WidenParams {
  BlockMatrix source;  // without scales, its data is 16-bit
  Element element;     // of 16-bit data
  u16* widened;        // (terms, rows, columns rounded up to kStepDepth)
  int rows;
  int columns;
  bool interleaved;  // as the weights' Decoder is
  FoldReports folding;
};

inline constexpr int kPrepareCublasLtThreads = 256;
inline constexpr int kSwizzleTileBytes = kSwizzleRows * kSwizzleBlocks;

// cuBLASLt reads each from an address of its own, which is aligned to 16 bytes.
struct CublasLtScalars {
  alignas(16) float alpha;
  alignas(16) float zero;
  alignas(16) float one;
};

struct PrepareCublasLtParams {
  struct Operand {
    BlockMatrix source;
    int rows;
    i64 tiles;  // of the swizzled layout
    u8* scales;
  };

  Operand operands[2];
  int blocks;  // in a row
  GemmResult result;
  u16* bias;  // if the result has one, which is then 16-bit
  CublasLtScalars* scalars;
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

inline constexpr int kGemmWarps = 8;
inline constexpr int kWarpFeatures = 32;
inline constexpr int kActivationStages = 2;

// Every warp takes all of the tile's tokens. The fewer those are, the more of the warps go along K,
// which keeps the tiles many and a round's activations the same size.
struct GemmConfig {
  Format format = Format::mxfp8;  // of the weights
  int tokens = 0;                 // 16, 32, 64 or 128
  int late_slice = 0;  // of a round's eight, before which half the warps start their copies

  constexpr bool operator==(const GemmConfig&) const = default;

  constexpr int threads() const { return kGemmWarps * kWarpThreads; }
  constexpr int feature_warps() const { return tokens / kWarpRows; }
  constexpr int depth_warps() const { return kGemmWarps / feature_warps(); }
  constexpr int features() const { return feature_warps() * kWarpFeatures; }

  constexpr int shared_bytes() const {
    return kActivationStages * depth_warps() * tokens * kWidenedStepBytes +
           kGemmWarps * kWarpFeatures * step_bytes(format);
  }
};

struct GemmParams {
  BlockMatrix weights;
  const u8* activations;  // as widen.cuh leaves them
  bool two_terms;         // a tile then has half as many tokens
  int columns;
  int scale_blocks;
  int steps;
  int part_steps;  // that the tensor cores sum by themselves
  int token_tiles;
  int feature_tiles;
  GemmResult result;
};

}  // namespace truetile::kernels::sm80

namespace truetile::kernels::sm90 {

inline constexpr int kGemmWarpgroups = 2;
inline constexpr int kTileFeatures = kGemmWarpgroups * kWarpgroupRows;
inline constexpr int kPanelDepth = 64;     // the K of 128 bytes of widened activations
inline constexpr int kStagedTokens = 128;  // of the result in shared memory at once
inline constexpr int kMostSplits = 8;      // the largest portable cluster
inline constexpr int kFoldingWarps = 3;    // in a CTA of the FP8 kernel

inline constexpr int kSkinnyTokens = 16;
inline constexpr int kSkinnyFeatures = 64;  // the most in one pass
inline constexpr int kSkinnyWarps = 16;
inline constexpr int kSkinnyStages = 2;

// Of one row in one step, and one more in case the row's scales start inside a word.
constexpr int scale_words(Format format) { return kStepDepth / block_size(format) / 4 + 1; }

// As many as fill 4 KiB.
constexpr int skinny_part_features(Format format) { return 4096 / step_bytes(format); }

enum class Gemm : int { skinny, wide, fp8 };

struct GemmConfig {
  static constexpr int warpgroups = kGemmWarpgroups;

  Gemm kernel = Gemm::wide;
  Format format = Format::mxfp8;  // of the weights
  int tokens = 0;
  int cluster_size = 1;  // that share the activations
  int weight_stages = 0;
  int token_stages = 0;  // of 128 bytes a token

  constexpr bool operator==(const GemmConfig&) const = default;

  constexpr int threads() const {
    return kernel == Gemm::skinny ? kSkinnyWarps * kWarpThreads
                                  : (1 + warpgroups) * kWarpgroupThreads;
  }
  constexpr int producer_registers() const { return kernel == Gemm::fp8 ? 72 : 40; }
  constexpr bool stages_result() const { return tokens > kStagedTokens; }

  constexpr int shared_bytes() const {
    const int row_bytes = step_bytes(format) + (kernel == Gemm::fp8 ? 0 : 4 * scale_words(format));
    if (kernel == Gemm::skinny) {
      const int activations = tokens * (kWidenedStepBytes + 4 * scale_words(format));
      return kSkinnyWarps *
                 (kSkinnyStages * skinny_part_features(format) * row_bytes + activations) +
             kControlBytes;
    }
    const int stages = weight_stages * kTileFeatures * row_bytes + token_stages * tokens * 128;
    const int staging =
        stages_result() ? bytes_of(Element::bfloat16, kStagedTokens * kTileFeatures) : 0;
    const int factors = kernel == Gemm::fp8 ? warpgroups * tokens * 4 : 0;
    return round_up(stages + staging + factors, 1024) + kControlBytes;
  }
};

struct GemmTiling {
  int feature_tiles;  // of a whole pair of CTAs, where there are pairs
  int token_tiles;
  int tile_tokens;  // half the kernel's, if activations come as two terms
  int group;        // the token tiles that are walked together, to share the L2 cache
  int steps;        // along K
  int splits;       // of K over a cluster, which then has only one tile
  int split_steps;
};

struct GemmParams {
  TensorMap weight_map;
  TensorMap activation_map;
  TensorMap result_map;
  bool result_is_mapped;
  GemmResult result;
  GemmTiling tiling;
  FoldReports folding;

  // The wide kernel's.
  BlockMatrix weights;
  int scale_blocks;
  int part_steps;  // that the tensor cores sum by themselves

  // The FP8 kernel's.
  FoldParams fold;
};

struct SkinnyParams {
  TensorMap weight_maps[2];  // for each part of a pass
  TensorMap activation_map;
  BlockMatrix weights;
  BlockMatrix activations;  // without scales, its data is 16-bit
  Element element;          // of 16-bit data
  int steps;
  int part_steps;  // that the tensor cores sum by themselves
  int scale_blocks;
  int pass_features;  // a multiple of eight
  GemmResult result;
};

}  // namespace truetile::kernels::sm90
