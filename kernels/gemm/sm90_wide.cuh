// The exact block-scaled GEMM for Hopper, for any number of tokens. It computes the transposed
// result W A^T. The weights stay packed until they are in registers, where they are widened to
// bfloat16 as wgmma's left operand. So they cross L2 packed, and bfloat16 activations are read as
// they are, in one launch with no scratch. Other activations are widened first (widen.cuh).
//
// Reading and widening the weights is the bottleneck with few tokens, and the tensor cores with
// many. A step is 128 of K, in two panels. A warpgroup widens a turn's weights while the tensor
// cores multiply those of the turn before. A turn is a step, or in the widest tiles a panel. Where
// tiles are few, K is split over a cluster and summed through its shared memory, with no scratch,
// no atomics and a fixed order. Stream-K through global memory is 10 to 30% slower than the best
// tile on an H100, on the shapes that leave most of a wave empty.
//
// Widening does not hide under the MMAs, however the two are interleaved. On an H100 it is about a
// fifth of a step at 96 or 128 tokens. Sharing such a tile's activations in a pair gains nothing.
//
// Experts in FP4 with few tokens each are multiplied by mma.sync, in two CTAs an SM.
//
// Of a float32 scale the weights take only the power of two. Each step's sums get the rest as they
// are added to a second accumulator.
//
// Roles
// - Warp 0 draws the tiles, and loads the weights into `pipeline`. It copies repacked weights'
//   scales too, a swizzled tile at a time. Warps 2 and 3 gather other scales.
// - Warp 1 loads the activations. They are part of the same stages where at least four of those
//   fit, which spares the consumers barriers. Else they go a panel at a time through
//   token_pipeline.
//   A grouped kernel may gather them instead (sm90_groups.cuh).
// - The consumer warpgroups have 64 features each. splits_delivered counts the bytes of the sums
//   that they receive from the cluster.
#pragma once

#include "gemm/fold.cuh"
#include "gemm/sm90_epilogue.cuh"
#include "gemm/sm90_fragments.cuh"
#include "gemm/sm90_groups.cuh"

namespace truetile::kernels::sm90 {

template <GemmConfig kConfig>
class WideGemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    if (leaves_to_fast_route(params.folding)) return;
    Shared& shared = shared_memory<Shared>();
    const Scheduler scheduler(params, shared.scheduler);
    const auto set_up = [&] {
      constexpr int kGatherers = kConfig.repacked ? 0 : kScaleThreads;
      const int loaders = Tokens::threads(params);
      prefetch_maps(params.rows);
      prefetch_maps(params.columns);
      shared.pipeline.init(kConfig.warpgroups, (kJoint ? 1 + loaders : 1) + kGatherers);
      if (!kJoint) shared.token_pipeline.init(kConfig.warpgroups, loaders);
      shared.scheduler.init(loaders + kGatherers);
      shared.splits_delivered.init(1);
    };
    const auto produce = [&](int warp) {
      if (warp > Tokens::kWarps) {
        if constexpr (!kConfig.repacked) gather_scales(params, shared, scheduler);
      } else if (kConfig.grouped && warp > 0) {
        load_activations(params, shared, scheduler);
      } else {
        ptx::keep_one_lane();
        warp == 0 ? load_packed_weights<kConfig>(params, scheduler, State(shared.pipeline),
                                                 shared.stages.weights, shared.scales)
                  : load_activations(params, shared, scheduler);
      }
    };
    run_roles<kConfig>(
        set_up, produce, [&](int warp) TT_INLINE { consume(params, shared, scheduler, warp); },
        [&] { scheduler.prefetch_weights(); });
  }

 private:
  static constexpr Format kFormat = kConfig.format;
  static constexpr int kFeatures = kConfig.rows();
  static constexpr int kTokens = kConfig.columns;
  static constexpr int kPair = kConfig.cluster_size;
  static constexpr int kStages = kConfig.row_stages;
  static constexpr bool kJoint = kConfig.column_stages == 0;
  static constexpr int kStageSteps = kConfig.stage_steps();  // the scheduler counts them as one
  static constexpr int kTurnPanels = kJoint ? 2 * kStageSteps : 1;
  static constexpr int kTokenStages = kJoint ? kTurnPanels * kStages : kConfig.column_stages;
  static constexpr bool kPromotes = has_float_scales(kFormat);
  static_assert(!kJoint || kPair == 1);
  static_assert(!kConfig.by_runs || (kJoint && !kPromotes && !kConfig.grouped));

  using Scheduler = GemmTileScheduler<kConfig>;
  using Tile = Scheduler::Tile;
  using Tokens = TokenLoader<kConfig, kConfig.grouped && kConfig.repacked ? 3 : 1>;
  using Epilogue = TransposingEpilogue<kConfig>;
  using Reader = FragmentReader<kConfig>;
  using State = PipelineState<kStages>;
  using TokenState = PipelineState<kJoint ? 1 : kTokenStages, kPair>;
  using WeightTile = Reader::Tile;
  using TokenTile = SmemTile<Element::bfloat16, kTokens, kPanelDepth>;

  struct Stages {
    TokenTile tokens[kTokenStages];
    WeightTile weights[kStages];
  };

  struct Shared {
    Stages stages;
    Epilogue::Staging staging;
    Reader::Scales scales[kStages * kStageSteps];
    Pipeline<kStages> pipeline;
    Pipeline<kJoint ? 1 : kTokenStages, kPair> token_pipeline;
    Scheduler::Shared scheduler;
    ptx::Mbarrier splits_delivered;
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);

  static TT_DEVICE void gather_scales(const GemmParams& params, Shared& shared,
                                      const Scheduler& scheduler) {
    constexpr int kThreadFeatures = kFeatures / kScaleThreads;
    const int thread = threadIdx.x % kScaleThreads;
    State state(shared.pipeline);
    scheduler.follow([&](Tile tile) {
      const BlockMatrix& weights = scheduler.weights(tile);
      ScaleRowOf<kFormat> rows[kThreadFeatures];
#pragma unroll
      for (int i = 0; i < kThreadFeatures; ++i) {
        const int feature = feature_at<kConfig>(params, tile.row + i * kScaleThreads + thread);
        rows[i] = {weights, feature, feature < params.result.features ? params.scale_blocks : 0};
      }
#pragma unroll 1
      for (int step = scheduler.first_step(), end = scheduler.end_step(); step < end; ++step) {
        state.wait_until_empty();
#pragma unroll
        for (int i = 0; i < kStageSteps; ++i) {
          start_copies<kFormat>(weights, params.scale_blocks, rows, kStageSteps * step + i,
                                shared.scales[kStageSteps * state.stage() + i].words, thread);
        }
        state.full().arrive_after_copies();
        state.advance();
      }
    });
  }

  static TT_DEVICE void load_activations(const GemmParams& params, Shared& shared,
                                         const Scheduler& scheduler) {
    conditional_t<kJoint, State, TokenState> state(
        choose<kJoint>(shared.pipeline, shared.token_pipeline));
    if constexpr (kConfig.grouped) {
      Tokens::template run<kTurnPanels>(params, scheduler, state,
                                        2 * kStageSteps * scheduler.end_step(),
                                        [&](int panel) { return &shared.stages.tokens[panel]; });
    } else {
      scheduler.template follow<false>([&](Tile tile) {
        const OperandBox box(params.columns, tile.column, kTokens);
#pragma unroll 1
        for (int panel = 2 * scheduler.first_step(), end = 2 * scheduler.end_step(); panel < end;
             panel += kTurnPanels) {
          state.wait_until_empty();
          state.full().arrive_expecting(kTurnPanels * box.size * TokenTile::kRowBytes);
#pragma unroll
          for (int i = 0; i < kTurnPanels; ++i) {
            load_columns<kConfig>(params, box,
                                  &shared.stages.tokens[state.stage() * kTurnPanels + i],
                                  (panel + i) * kPanelDepth, state.full());
          }
          state.advance();
        }
      });
    }
  }

  // Adds some steps to the sums, a turn at a time. A stage is released once the MMA that used it is
  // complete: only then have its loads finished.
  template <int kWidth>
  static TT_DEVICE void multiply(const GemmParams& params, Shared& shared, const Reader& reader,
                                 int steps, State& state, TokenState& tokens,
                                 Accumulator<kWidth>& sums) {
    Operand<kPanelDepth> operands[2][kTurnPanels] = {};
    Accumulator<kPromotes ? kWidth : 2> step_sums = {};
    float step_scales[kThreadRows] = {};
    auto& product = choose<kPromotes>(step_sums, sums);
    typename Reader::StepScales scales;
    ptx::Mbarrier* used = &state.empty();
    ptx::Mbarrier* used_tokens = &tokens.empty();

    const auto finish_turn = [&](int turn, bool ends_step) {
      wait_mma<0>(product);
      for (auto& operand : operands[turn]) ptx::pin(operand.slices);
      if constexpr (kPromotes) {
        if (ends_step) sums.add_scaled_rows(step_sums, step_scales);
      }
    };
    const auto take_turn = [&](int turn, bool follows) {
      const int first_panel = kJoint ? 0 : turn;
      const int stage = state.stage();
      if (first_panel == 0) {
        state.wait_until_full();
        scales = reader.read(shared.scales[stage]);
      }
#pragma unroll
      for (int i = 0; i < kTurnPanels; ++i)
        reader.widen(shared.stages.weights[stage], scales, first_panel + i, operands[turn][i]);
      // Without a loop in between, ptxas would wait for the last MMA before it widens.
      kJoint ? state.wait_until_full() : tokens.wait_until_full();
      Tokens::fence(params);
      finish_turn(1 - turn, first_panel == 0);
      if constexpr (kPromotes) {
#pragma unroll
        for (int row = 0; row < kThreadRows; ++row) step_scales[row] = scales.rests[row];
      }
#pragma unroll
      for (int i = 0; i < kTurnPanels; ++i) {
        start_mma_accumulate<ptx::Major::k>(
            product, operands[turn][i],
            first_rows<kWidth>(shared.stages.tokens[kJoint ? 2 * stage + i : tokens.stage()]),
            !kPromotes || first_panel + i == 1);
      }
      if (first_panel == 0) State::release(*used, follows);
      if constexpr (!kJoint) {
        TokenState::release(*used_tokens, follows);
        used_tokens = &tokens.empty();
        tokens.advance();
      }
      if (first_panel + kTurnPanels < 2) return;
      used = &state.empty();
      state.advance();
    };

#pragma unroll 1
    for (int step = 0; step < steps; step += kTurnPanels) {
      take_turn(0, step > 0);
      if (kJoint && step + 1 == steps) break;
      take_turn(1, true);
    }
    finish_turn(1, true);
    for (auto& operand : operands[0]) ptx::pin(operand.slices);
    // Or the operands of every width would hold their registers from the kernel's start.
    if (kConfig.grouped && params.tiling.steps < 0) ptx::pretend_to_use(operands);
    State::release(*used, steps > 0);
    if (!kJoint) TokenState::release(*used_tokens, steps > 0);
  }

  // The same, but each run's MMAs start as soon as it is widened. A warpgroup then holds a stage
  // for half as long, which gains up to 8% from 64 tokens on.
  static TT_DEVICE void multiply_by_runs(Shared& shared, const Reader& reader, int steps,
                                         State& state, Accumulator<kTokens>& sums) {
    Operand<kPanelDepth> operands[2] = {};
    ptx::Mbarrier* used = &state.empty();
    const auto finish_step = [&](bool exists) {
      wait_mma<0>(sums);
      for (auto& operand : operands) ptx::pin(operand.slices);
      State::release(*used, exists);
    };
    ptx::pin(sums.values);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = state.stage();
      state.wait_until_full();
      const auto scales = reader.read(shared.scales[stage]);
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const auto start = [&](int run) {
          start_mma_on_columns<ptx::Major::k>(sums, operands[panel],
                                              shared.stages.tokens[2 * stage + panel],
                                              {run * Reader::kRun, (run + 1) * Reader::kRun});
        };
        reader.widen(shared.stages.weights[stage], scales, panel, operands[panel], [&](int run) {
          if (run > 0) return start(run - 1);
          if (panel > 0) return;
          if (is_fp4(kFormat) && kConfig.repacked) state.wait_until_full();  // as in multiply()
          finish_step(step > 0);
        });
        start(Reader::kPanelRuns - 1);
      }
      ptx::wgmma_commit();
      used = &state.empty();
      state.advance();
    }
    finish_step(steps > 0);
  }

  // The same by mma.sync, for `kGroups` of eight tokens. A wgmma takes no less time for being so
  // narrow, and memory would wait for it.
  template <int kGroups, int kWidth>
  static TT_DEVICE void multiply_by_warps(Shared& shared, const Reader& reader, int steps, int warp,
                                          State& state, Accumulator<kWidth>& sums) {
    const int lane = ptx::fresh_lane();
    const auto first = shared.stages.tokens[0].place(lane % 8, lane / 8 * 8);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = state.stage();
      state.wait_until_full();
      typename Reader::StepScales scales;
#pragma unroll
      for (int panel = 0; panel < kTurnPanels; ++panel) {
        if (panel % 2 == 0) scales = reader.read(shared.scales[kStageSteps * stage + panel / 2]);
        Operand<kPanelDepth> weights;
        reader.widen(shared.stages.weights[stage], scales, panel, weights);
#pragma unroll
        for (int k = 0; k < kPanelDepth; k += 2 * kMmaDepth) {
#pragma unroll
          for (int group = 0; group < kGroups; ++group) {
            u32 tokens[4];
            ptx::load_matrices(tokens, first.further(k) + TokenTile::row_offset(8 * group) +
                                           (kTurnPanels * stage + panel) * TokenTile::kBytes);
            ptx::mma(sums.values + 4 * group, weights.slices[k / kMmaDepth], tokens[0], tokens[1]);
            ptx::mma(sums.values + 4 * group, weights.slices[k / kMmaDepth + 1], tokens[2],
                     tokens[3]);
          }
        }
      }
      sync_warpgroup(warp / 4);
      state.release_and_advance();
    }
  }

  static TT_DEVICE void consume(const GemmParams& params, Shared& shared,
                                const Scheduler& scheduler, int warp) {
    const int steps = scheduler.end_step() - scheduler.first_step();
    State state(shared.pipeline);
    TokenState tokens(shared.token_pipeline);
    float gain = kConfig.grouped ? 0 : GivenFactors(params.result).gain<kFormat>();
    scheduler.serve([&](Tile tile) TT_INLINE {
      const GemmResult& result = scheduler.result(tile);
      if (kConfig.grouped) gain = GivenFactors(result).gain<kFormat>();
      if (kConfig.warpgroups > 2)
        ptx::pin(gain);  // or what is made of it outlives the tile, and spills
      const Reader reader(params, scheduler.weights(tile), tile.row, warp, gain);
      const Epilogue epilogue(params, result, tile, warp, gain);
      Accumulator<kTokens> sums = {};
      with_used_columns<kConfig>(params, tile, sums, [&](auto& used) TT_INLINE {
        sum_in_parts(used, steps, params.part_steps, [&](int first, int end) {
          if constexpr (kConfig.by_runs) {
            multiply_by_runs(shared, reader, end - first, state, used);
          } else if constexpr (kConfig.by_warps()) {
            constexpr int kGroups = sizeof(used) / sizeof(Accumulator<8>);
            params.tiling.tile_columns == kTokens&& tile.end - tile.column <= 8 * (kGroups - 1)
                ? multiply_by_warps<kGroups - 1>(shared, reader, end - first, warp, state, used)
                : multiply_by_warps<kGroups>(shared, reader, end - first, warp, state, used);
          } else {
            multiply(params, shared, reader, end - first, state, tokens, used);
          }
        });
      });
      if (params.tiling.tile_columns < kTokens) {
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) {
          const int first = kConfig.grouped ? i / 4 * 8 + i % 4 : i;
          sums.values[i] =
              sums.values[first] + sums.values[first + (kConfig.grouped ? 4 : kTokens / 4)];
        }
      }
      epilogue.add_splits_and_write(sums, shared.staging, shared.stages, shared.splits_delivered);
    });
    ptx::wait_for_store_reads<0>();
  }
};

}  // namespace truetile::kernels::sm90
