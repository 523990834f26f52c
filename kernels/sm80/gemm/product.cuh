// The exact block-scaled product for any GPU from Ampere on. widen.cuh has prepared the
// activations.
//
// Roles     none. A block takes one tile. Each of its eight warps takes 32 features and all of the
//           tile's tokens, so a weight is decoded once, in registers, as mma's right operand. Warps
//           with the same features take turns along K, a step each in a round, and are added up in
//           a fixed order.
// Barriers  one in each round, or none if no warps share activations. A round's copies are started
//           during the round before.
// Budget    64 KiB for two stages of activations, which later carry the sums. 32 KiB for one stage
//           of FP8 weights, whose second stage is 32 registers. Up to 128 registers of sums.
#pragma once

#include "ptx/grid.cuh"
#include "ptx/mma.cuh"
#include "sm80/gemm/activations.cuh"
#include "sm80/gemm/results.cuh"

namespace truetile::kernels::sm80 {

template <GemmConfig kConfig>
class Gemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    const int turn = kTurns == 1 ? 0 : warp / kFeatureWarps;
    const Corner corner = corner_of(params);
    const int feature = corner.feature + warp % kFeatureWarps * kWarpFeatures;
    Weights weights(params, shared.weights[warp], feature, turn);
    Activations activations(params, shared.activations[turn], corner.token, turn,
                            threadIdx.x % kTurnThreads);
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();

    start_loads(weights, activations, 0, turn);
    Sums sums = {};
    int stage = 0;
    const auto add = [&](int first, int end) {
#pragma unroll 1
      for (int step = first + turn; step - turn < end; step += kTurns, stage ^= 1) {
        ptx::wait_for_copies();
        __syncwarp();
        weights.take();
        // The activations are then whole, and nobody still reads what the next copies replace.
        kFeatureWarps == 1 ? __syncwarp() : __syncthreads();
        if (kTurns == 1 || step < params.steps)
          multiply(weights, activations, stage, step, warp >= kGemmWarps / 2, sums);
      }
    };
    sum_in_parts(sums, params.steps, params.part_steps * kTurns, add);
    ptx::wait_for_copies();

    if constexpr (kTurns > 1) add_turns(shared, turn, sums);
    if (turn == 0) GemmWriter(params, feature).write(sums, corner.token);
  }

 private:
  static constexpr int kFeatureWarps = kConfig.feature_warps();
  static constexpr int kTurns = kConfig.depth_warps();
  static constexpr int kTurnThreads = kFeatureWarps * kWarpThreads;
  static constexpr int kTokenTiles = kConfig.tokens / kWarpRows;
  static constexpr u32 kGroup = 8;  // the tiles of tokens that are walked together, to share L2

  using Weights = GemmWeights<kConfig.format, kTurns>;
  using Activations = GemmActivations<kConfig.tokens, kTurns>;
  using Sums = RowSums[kTokenTiles];

  struct Shared {
    union {
      Activations::Stages activations[kTurns];
      float4 sums[larger(kTurns - 1, 1)][kTurns == 1 ? 1 : kTokenTiles * kFeatureTiles]
                 [kTurnThreads];
    };
    Weights::Buffer weights[kGemmWarps];
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes() && sizeof(Shared) <= kPortableSharedBytes);

  struct Corner {
    int token;
    int feature;
  };

  static TT_DEVICE Corner corner_of(const GemmParams& params) {
    const u32 first = blockIdx.x / (kGroup * params.feature_tiles) * kGroup;
    const u32 place = blockIdx.x - first * params.feature_tiles;
    const u32 height = smaller(kGroup, params.token_tiles - first);
    const int tokens = params.two_terms ? kConfig.tokens / 2 : kConfig.tokens;
    return {static_cast<int>(first + place % height) * tokens,
            static_cast<int>(place / height) * kConfig.features()};
  }

  // The weights come first, as from further away.
  static TT_DEVICE void start_loads(Weights& weights, Activations& activations, int stage,
                                    int step) {
    weights.start_load();
    activations.start_load(stage, step);
  }

  // A warp that starts its copies multiplies nothing meanwhile, so of the two warps that share a
  // tensor core, one is `late` to do so.
  static TT_DEVICE void multiply(Weights& weights, Activations& activations, int stage, int step,
                                 bool late, Sums& sums) {
    Octet right[kFeatureTiles];
#pragma unroll
    for (int slice = 0; slice < kStepDepth / kMmaDepth; ++slice) {
      if (slice == (late ? kConfig.late_slice : 0)) {
        start_loads(weights, activations, stage ^ 1, step + kTurns);
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        u32 left[4];
        activations.read(left, stage, tile, slice);
#pragma unroll
        for (int i = 0; i < kFeatureTiles; ++i) {
          if (tile == 0 && slice % 2 == 0) right[i] = weights.octet(i, slice / 2);
          const u32* const pairs = right[i].pairs + slice % 2 * 2;
          ptx::mma(sums[tile][i], left, pairs[0], pairs[1]);
        }
      }
    }
  }

  // Leaves the totals with the warps of turn 0.
  static TT_DEVICE void add_turns(Shared& shared, int turn, Sums& sums) {
    const auto for_each_part = [&](int source, auto visit) {
#pragma unroll
      for (int i = 0; i < kTokenTiles * kFeatureTiles; ++i) {
        visit(shared.sums[source - 1][i][threadIdx.x % kTurnThreads],
              sums[i / kFeatureTiles][i % kFeatureTiles]);
      }
    };
    __syncthreads();
    if (turn > 0) {
      for_each_part(turn,
                    [](float4& part, float* sum) { part = {sum[0], sum[1], sum[2], sum[3]}; });
    }
    __syncthreads();
    if (turn > 0) return;
#pragma unroll
    for (int source = 1; source < kTurns; ++source) {
      for_each_part(source, [](float4 part, float* sum) {
        sum[0] += part.x;
        sum[1] += part.y;
        sum[2] += part.z;
        sum[3] += part.w;
      });
    }
  }
};

}  // namespace truetile::kernels::sm80
