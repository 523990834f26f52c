// What the host and the kernels of the block-scaled product agree on.
//
// "Features" are the rows of the weights and "tokens" those of the activations. The wide and FP8
// kernels compute the transposed product, so that a tile can have as few as 32 tokens.
#pragma once

#include "common/gemm_result.hpp"
#include "common/widen.hpp"
#include "sm90/block.hpp"

namespace truetile::kernels::sm90 {

inline constexpr int kGemmWarpgroups = 2;
inline constexpr int kTileFeatures = kGemmWarpgroups * kWarpgroupRows;
inline constexpr int kPanelDepth = 64;     // the K of 128 bytes of widened activations
inline constexpr int kStagedTokens = 128;  // of the result in shared memory at once
inline constexpr int kMostSplits = 8;      // the largest portable cluster
inline constexpr int kFoldingWarps = 3;    // in a block of the FP8 kernel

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
  int cluster_blocks = 1;  // that share the activations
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
      const int activations = tokens * (kStepDepth * kElementBytes + 4 * scale_words(format));
      return kSkinnyWarps *
                 (kSkinnyStages * skinny_part_features(format) * row_bytes + activations) +
             kControlBytes;
    }
    const int rings = weight_stages * kTileFeatures * row_bytes + token_stages * tokens * 128;
    const int staging = stages_result() ? kStagedTokens * kTileFeatures * kElementBytes : 0;
    const int factors = kernel == Gemm::fp8 ? warpgroups * tokens * 4 : 0;
    return round_up(rings + staging + factors, 1024) + kControlBytes;
  }
};

struct GemmTiling {
  int feature_tiles;  // of a whole pair of blocks, where there are pairs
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
