// What the host and the product kernels agree on.
//
// Both kernels compute the transposed product: the weights' rows ("features") are the rows of a
// tile and the activations' rows ("tokens") its columns, which can be as few as 16.
#pragma once

#include "common/gemm_result.hpp"
#include "common/widen.hpp"
#include "sm90/block.hpp"

namespace truetile::kernels::sm90 {

inline constexpr int kGemmWarpgroups = 2;
inline constexpr int kTileFeatures = kGemmWarpgroups * kWarpgroupRows;
inline constexpr int kPanelDepth = 64;     // the K of 128 bytes of widened activations
inline constexpr int kStagedTokens = 128;  // of the result in shared memory at once
inline constexpr int kMostClusterBlocks = 8;

// Of a row's scales in one step, and one more in case they start inside a word.
constexpr int scale_words(Format format) { return kStepDepth / block_size(format) / 4 + 1; }

inline constexpr int kSkinnyTokens = 16;
inline constexpr int kSkinnyTiles = 8;                         // of eight features, in one pass
inline constexpr int kSkinnyFeatures = 8 * kSkinnyTiles;
inline constexpr int kSkinnyRowBytes = 64;  // of one warp in one round
inline constexpr int kSkinnyPartFloats = kSkinnyFeatures + 8;  // padded against bank conflicts

enum class Route : int { exact, fp8, skinny };

struct GemmConfig {
  static constexpr int warpgroups = kGemmWarpgroups;

  Route route = Route::exact;
  Format format = Format::mxfp8;  // of the weights
  int tokens = 0;
  int cluster_blocks = 1;  // that share the activations
  int weight_stages = 0;
  int token_stages = 0;  // of 128 bytes a token
  int knob = 0;

  constexpr bool operator==(const GemmConfig&) const = default;

  constexpr int threads() const {
    return route == Route::skinny ? kSkinnyTokens * kWarpThreads : (1 + warpgroups) * kWarpgroupThreads;
  }
  constexpr int producer_registers() const { return 40; }
  constexpr int weight_row_bytes() const { return kStepDepth / elements_per_byte(format); }
  constexpr bool stages_result() const { return tokens >= kStagedTokens; }

  constexpr int shared_bytes() const {
    if (route == Route::skinny) {
      const int stage = kSkinnyFeatures * (kSkinnyRowBytes + 4 * scale_words(format));
      const int warp = weight_stages * stage + kSkinnyTokens * kSkinnyPartFloats * 4;
      return threads() / kWarpThreads * warp + kControlBytes;
    }
    const int scales = route == Route::exact ? weight_stages * kTileFeatures * scale_words(format)
                                             : warpgroups * tokens;
    return weight_stages * kTileFeatures * weight_row_bytes() + token_stages * tokens * 128 +
           (stages_result() ? kStagedTokens * kTileFeatures * kElementBytes : 0) +
           round_up(scales * 4, 1024) + kControlBytes;
  }
};

struct GemmTiling {
  int feature_tiles;  // of a whole cluster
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

  // The exact route's.
  BlockMatrix weights;
  int scale_blocks;

  // The FP8 route's.
  const float* token_factors;
  const float* feature_factors;
};

struct SkinnyParams {
  TensorMap weight_map;
  BlockMatrix weights;
  BlockMatrix activations;  // without scales, its data is 16-bit
  Element element;          // of 16-bit data
  int columns;
  int pass_features;  // a multiple of eight
  GemmResult result;
};

}  // namespace truetile::kernels::sm90
