// What the host and the portable block-scaled product agree on.
//
// "Features" are the rows of the weights and "tokens" those of the activations.
#pragma once

#include "common/gemm_result.hpp"
#include "common/widen.hpp"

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
    return kActivationStages * depth_warps() * tokens * kStepDepth * kElementBytes +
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
