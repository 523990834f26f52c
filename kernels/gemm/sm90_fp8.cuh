// The GEMM of two folded operands (fold.cuh) on Hopper's FP8 tensor cores, in tiles of 128 features
// by 256 tokens.
//
// Power is the bottleneck: other orders of tiles, cache hints, weights in registers and prefetching
// the rows to fold gain nothing on an H100. The tensor cores' own sums keep about 14 bits, so they
// are added to float32 sums after every 128 of K. Those take 128 registers, which leaves room for
// one step's sums of half the tokens at a time. One warpgroup adds while the other multiplies.
//
// Roles
// - Warp 0 loads both operands into one pipeline. Before a tile it waits for a count in global
//   memory, of the rows left to fold in each of the tile's panels.
// - Warps 1 to 3 fold the rows of later tiles. That gains 4% at 8192^3, where a quarter of the rows
//   are left to the first pass. The cost model leaves that pass more where tiles would wait.
// - Two consumer warpgroups have 64 features each.
#pragma once

#include "core/sm90_pipeline.cuh"
#include "gemm/fold.cuh"
#include "gemm/sm90_tile.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace truetile::kernels::sm90 {

// Folds the rows that the first pass left, in spare warps of the FP8 GEMM.
//
// Warps fetch rows from one counter, and wait for nothing. So a row that a tile needs is either
// with a running warp or left for the tile's own CTA to fetch, however few CTAs are resident.
TT_DEVICE void fold_late_rows(const FoldParams& params) {
  if (params.early_rows == params.rows()) return;
  const bool leads = ptx::lane() == 0;
  const auto draw = [&] { return leads ? atomicAdd(&params.late->next_place, 1) : 0; };
  u32 folded = 0;
#pragma unroll 1
  for (u32 place = ptx::uniform(draw()); place < params.rows(); ++folded) {
    const OperandRow row = params.row_at(place);
    const bool folds_well = RowFolding::fold(params, row);
    const u32 next = draw();
    __syncwarp();
    if (leads) {
      if (!folds_well) atomicOr(&params.late->refused, 1);
      ptx::count_down(params.operands[row.side].rows_left + row.index / kFoldPanelRows, 1);
    }
    place = ptx::uniform(next);
  }
  if (leads) ptx::count_down(&params.late->rows_left, folded);
}

// After this, TMA may read the tile's rows.
TT_DEVICE void wait_until_folded(const FoldParams& params, TileCorner corner) {
  if (params.early_rows == params.rows()) return;
  const auto wait = [](const FoldedOperand& operand, int row) {
    // The second CTA of a pair can lie past the last feature.
    ptx::wait_for_zero(operand.rows_left + min(row, operand.rows - 1) / kFoldPanelRows);
  };
  wait(params.operands[0], corner.token);
  wait(params.operands[1], corner.feature);
  ptx::fence_async_proxy_global();
}

template <GemmConfig kConfig>
class Fp8Gemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      ptx::prefetch_map(params.weight_map);
      ptx::prefetch_map(params.activation_map);
      shared.pipeline.init(kGemmWarpgroups);
    };
    const auto produce = [&](int warp) {
      if (!early_rows_fold_well(params.folding)) return;
      if (warp > 0) {
        fold_late_rows(params.fold);
      } else if (ptx::elect_one()) {
        load(params, shared);
      }
    };
    run_roles<kConfig>(set_up, produce, [&](int warp) { consume(params, shared, warp); });
  }

 private:
  static constexpr int kTokens = kConfig.tokens;
  static constexpr int kHalf = kTokens / 2;
  static constexpr int kPair = kConfig.cluster_size;
  static constexpr int kStages = kConfig.weight_stages;
  static constexpr Element kElement = Element::float8_e4m3;
  static_assert(kTokens == kFoldPanelRows && kFoldPanelRows % kTileFeatures == 0);
  static_assert(kTokens == 2 * kWarpgroupThreads && kConfig.token_stages == kStages);

  using Scheduler = GemmTileScheduler<kPair>;
  using State = PipelineState<kStages, kPair>;

  struct Stage {
    SmemTile<kElement, kWarpgroupRows, kStepDepth> weights[kGemmWarpgroups];
    SmemTile<kElement, kHalf, kStepDepth> tokens[2];
  };

  struct Shared {
    Stage stages[kStages];
    ResultStaging staging[kGemmWarpgroups];
    float token_factors[kGemmWarpgroups][kTokens];
    Pipeline<kStages, kPair> pipeline;
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);

  static TT_DEVICE void load(const GemmParams& params, Shared& shared) {
    State state(shared.pipeline);
    Scheduler(params.tiling).for_each([&](TileCorner corner) {
      wait_until_folded(params.fold, corner);
#pragma unroll 1
      for (int column = 0; column < params.tiling.steps * kStepDepth; column += kStepDepth) {
        Stage& stage = shared.stages[state.stage()];
        state.wait_until_empty();
        state.full().arrive_expecting(sizeof(Stage));
        load_halves<kPair>(stage.tokens, params.activation_map, {column, corner.token}, kHalf,
                           state.full());
        ptx::tma_load(stage.weights[0].address(), params.weight_map, {column, corner.feature},
                      state.full());
        state.advance();
      }
    });
  }

  static TT_DEVICE void consume(const GemmParams& params, Shared& shared, int warp) {
    if (!early_rows_fold_well(params.folding)) return;
    const int consumer = warp / 4;
    const int thread = threadIdx.x % kWarpgroupThreads;
    float* const token_factors = shared.token_factors[consumer];
    State state(shared.pipeline);
    State used(shared.pipeline);

    Scheduler(params.tiling).for_each([&](TileCorner corner) {
      state.wait_until_full();  // which shows that the tile's factors exist too
      const Epilogue epilogue(params, corner, warp);
      sync_warpgroup(consumer);  // the last tile has done with its factors
#pragma unroll
      for (int i = thread; i < thread + kTokens; i += kWarpgroupThreads) {
        const int token = min(corner.token + i, params.result.tokens - 1);
        ptx::copy_word(token_factors + i, params.fold.operands[0].factors + token, 4);
      }

      Accumulator<kTokens> sums = {};
      for (int step = 1; step <= params.tiling.steps; ++step) {
        const Stage& stage = shared.stages[state.stage()];
        const Resident<kElement, kStepDepth, 0> weights(stage.weights[consumer], 0);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Accumulator<kHalf> part;
          start_mma_transposed(part, weights, stage.tokens[half]);
          // Waiting for the next stage here keeps it out of the time between two MMAs.
          if (half == 1) {
            state.advance();
            if (step < params.tiling.steps) state.wait_until_full();
          }
          wait_mma<0>(part);
          if (half == 1) used.release_and_advance();
#pragma unroll
          for (int i = 0; i < kHalf / 2; ++i) sums.values[half * kHalf / 2 + i] += part.values[i];
          ptx::pin(sums.values);
        }
      }

      ptx::wait_for_copies();
      sync_warpgroup(consumer);
      const float* const factors = token_factors + fragment_column(ptx::fresh_lane());
      epilogue.write(sums, &shared.staging[consumer],
                     [&](float sum, int token) { return sum * factors[token]; });
    });
    ptx::wait_for_store_reads<0>();
  }
};

}  // namespace truetile::kernels::sm90
