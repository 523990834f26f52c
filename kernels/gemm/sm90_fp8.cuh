// The GEMM of two E4M3 operands on Hopper's FP8 tensor cores. Their own sums keep about 14 bits, so
// they are promoted to float32 sums after every step, 128 of K. One warpgroup promotes while the
// other multiplies. In a tile of 256 columns the float32 sums take 128 registers, which leaves room
// for one step's sums of half the columns at a time.
//
// The operands' scales come in one of three ways:
//
//   kernel       rows       a step's sums are multiplied by            for
//   folded       features   nothing: rows and columns have one factor  MX operands (fold.cuh)
//   by_block     tokens     a scale for each row and 128 columns       many tokens
//   by_column    features   a scale for each row and each column       few, or weights in 1x128
//
// With many tokens power is the bottleneck: other orders of tiles, cache hints, weights in
// registers and prefetching the rows to fold gain nothing on an H100.
//
// Roles
// - Warp 0 draws the tiles, and loads both operands into one pipeline. In a grouped kernel, warp 1
//   loads the activations (sm90_groups.cuh).
// - Warps 2 and 3 copy float32 scales into the same pipeline. A copy takes shared memory's time
//   from the MMAs for each cache line that it reads. So where tokens' scales lie row by row, four
//   steps' come at once, which gains 4%.
// - Or warps 1 to 3 fold the rows of later tiles, and before a tile warp 0 waits for a count in
//   global memory, of the rows left to fold in each of the tile's panels. That gains 4% at 8192^3,
//   where a quarter of the rows are left to the first pass.
// - Two consumer warpgroups have 64 rows each. splits_delivered counts the bytes of the sums that
//   they receive from the cluster.
#pragma once

#include "gemm/fold.cuh"
#include "gemm/sm90_epilogue.cuh"
#include "gemm/sm90_groups.cuh"
#include "gemm/sm90_operands.cuh"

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
  wait(params.operands[0], corner.column);
  wait(params.operands[1], corner.row);
  ptx::fence_async_proxy_global();
}

template <GemmConfig kConfig>
class Fp8Gemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    Shared& shared = shared_memory<Shared>();
    const Scheduler scheduler(params, shared.scheduler);
    const auto set_up = [&] {
      const int helpers =
          (kFolded ? 0 : kScaleThreads) + (kConfig.grouped ? Tokens::threads(params) : 0);
      prefetch_maps(params.rows);
      prefetch_maps(params.columns);
      shared.pipeline.init(kConfig.warpgroups, 1 + helpers);
      shared.scheduler.init(helpers);
      shared.splits_delivered.init(1);
    };
    const auto produce = [&](int warp) {
      if (kFolded && !early_rows_fold_well(params.folding)) return;
      if (warp == 0) {
        ptx::keep_one_lane();
        load(params, shared, scheduler);
      } else if constexpr (kFolded) {
        fold_late_rows(params.fold);
      } else if (warp >= 2) {
        load_scales(params, shared, scheduler);
      } else if constexpr (kConfig.grouped) {
        State state(shared.pipeline);
        Tokens::template run<1>(params, scheduler, state, scheduler.end_step(), [&](int stage) {
          return choose<kByBlock>(shared.stages[stage].rows, shared.stages[stage].columns);
        });
      }
    };
    run_roles<kConfig>(
        set_up, produce, [&](int warp) { consume(params, shared, scheduler, warp); },
        [&] { scheduler.prefetch_weights(); });
  }

 private:
  static constexpr bool kFolded = kConfig.kernel == Gemm::folded;
  static constexpr bool kByBlock = kConfig.kernel == Gemm::by_block;
  static constexpr int kRows = kConfig.rows();
  static constexpr int kColumns = kConfig.columns;
  static constexpr int kPartColumns = min(kColumns, 128);
  static constexpr int kParts = kColumns / kPartColumns;
  static constexpr int kPair = kConfig.cluster_size;
  static constexpr int kStages = kConfig.row_stages;
  static constexpr Element kElement = Element::float8_e4m3;
  static_assert(!kFolded || (kColumns == kFoldPanelRows && kFoldPanelRows % kRows == 0));

  using Scheduler = GemmTileScheduler<kConfig>;
  using Tile = Scheduler::Tile;
  using Tokens = TokenLoader<kConfig, 1>;
  using Epilogue = conditional_t<kByBlock, RowEpilogue<kConfig>, TransposingEpilogue<kConfig>>;
  using State = PipelineState<kStages, kPair>;

  struct Stage {
    SmemTile<kElement, kWarpgroupRows, kStepDepth> rows[kConfig.warpgroups];
    SmemTile<kElement, kPartColumns, kStepDepth> columns[kParts];
  };

  struct alignas(16) StageScales {
    conditional_t<kByBlock, float4, float> rows[kFolded ? 2 : kRows];
    float columns[kConfig.column_scales()];
  };

  struct Shared {
    Stage stages[kStages];
    Epilogue::Staging staging;
    conditional_t<kByBlock, float2, float> column_terms[kConfig.warpgroups][kColumns];
    StageScales scales[kStages];
    Pipeline<kStages, kPair> pipeline;
    Scheduler::Shared scheduler;
    ptx::Mbarrier splits_delivered;
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);

  // What a thread multiplies a step's sums by.
  class StepScales {
   public:
    // `gain` stands in for the scales of weights that have one a row. The shuffles keep ptxas from
    // reading parameters anew between two MMAs.
    TT_DEVICE StepScales(const GemmParams& params, float gain)
        : gain_(gain),
          by_row_(ptx::uniform(params.weights.format == Format::fp8_rowwise)),
          later_steps_(ptx::uniform(params.scale_steps - 1)) {}

    // Of each step in turn.
    TT_DEVICE void read(const StageScales& stage, int warp, int step) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const auto& stored = stage.rows[warp * kWarpRows + fragment_row(row)];
        if constexpr (kByBlock) {
          float4& ahead = rows_[row];
          ahead = {ahead.y, ahead.z, ahead.w};
          if ((step & later_steps_) == 0) ahead = stored;
        } else if constexpr (!kFolded) {
          rows_[row].x = stored;
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if constexpr (kByBlock) {
          columns_[i] = by_row_ ? gain_ : stage.columns[i];
        } else if (!kFolded && i % 2 == 0) {
          reinterpret_cast<float2&>(columns_[i]) =
              reinterpret_cast<const float2*>(stage.columns)[2 * i + ptx::lane() % 4];
        }
      }
    }

    TT_DEVICE void promote(Accumulator<kColumns>& sums, int part,
                           Accumulator<kPartColumns>& step) const {
      step.for_each([&](float value, int row, int index) {
        float& sum = sums.at(row, part * step.kPerRow + index);
        sum = kFolded ? sum + value
                      : fmaf(value, rows_[row].x * columns_[kByBlock ? part : index], sum);
      });
      ptx::pin(sums.values);
    }

   private:
    static constexpr int kCount = kByBlock ? kParts : kColumns / 4;

    float gain_;
    bool by_row_;
    int later_steps_;                // whose scales come with those of a step before
    float4 rows_[kThreadRows] = {};  // this step's, and by_block those of the next
    alignas(8) float columns_[kCount];
  };

  static TT_DEVICE void load(const GemmParams& params, Shared& shared, const Scheduler& scheduler) {
    State state(shared.pipeline);
    scheduler.lead([&](Tile tile, auto look_ahead) {
      if constexpr (kFolded) wait_until_folded(params.fold, tile);
      const OperandBox rows = scheduler.row_box(tile);
      const OperandBox columns(params.columns, tile.column, kColumns);
#pragma unroll 1
      for (int step = scheduler.first_step(), end = scheduler.end_step(); step < end; ++step) {
        Stage& stage = shared.stages[state.stage()];
        look_ahead(end - step);
        state.wait_until_empty();
        if constexpr (kConfig.grouped && kByBlock) {
          load_expert_columns(params, tile, stage, step, state.full());
        } else {
          state.full().arrive_expecting((rows.size + (kConfig.grouped ? 0 : columns.size)) *
                                        kStepDepth);
          scheduler.load_weights(rows, stage.rows, step, kStepDepth, state.full());
          if constexpr (!kConfig.grouped)
            load_columns<kConfig>(params, columns, stage.columns, step * kStepDepth, state.full());
        }
        state.advance();
      }
    });
  }

  // A part at a time, since gates lie apart from their ups.
  static TT_DEVICE void load_expert_columns(const GemmParams& params, const ExpertTile& tile,
                                            Stage& stage, int step, ptx::Mbarrier& loaded) {
    loaded.arrive_expecting(sizeof(stage.columns));
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int feature = feature_at<kConfig>(params, tile.column + part * kPartColumns);
      ptx::tma_load(stage.columns[part].address(), params.columns.whole,
                    {step * kStepDepth, feature, 0, tile.expert}, loaded);
    }
  }

  static TT_DEVICE void load_scales(const GemmParams& params, Shared& shared,
                                    const Scheduler& scheduler) {
    constexpr int kColumnScales = kConfig.column_scales();
    const int thread = threadIdx.x % kScaleThreads;
    State state(shared.pipeline);
    scheduler.follow([&](Tile tile) {
      const GemmResult& result = scheduler.result(tile);
      const BlockMatrix& weights = scheduler.weights(tile);
      const BlockMatrix& row_operand = kByBlock ? params.activations : weights;
      const BlockMatrix& column_operand = kByBlock ? weights : params.activations;
      const auto scales_at = [&](int place, bool of_token) -> FloatScaleRow {
        if (!of_token) {
          const int feature = feature_at<kConfig>(params, place);
          return {weights, feature, feature < result.features};
        }
        const bool exists = place < result.tokens;
        return {params.activations,
                kConfig.grouped && exists ? params.groups.source_of(place) : place, exists};
      };
      FloatScaleRow rows[kRows / kScaleThreads];
      FloatScaleRow columns[ceil_div(kColumnScales, kScaleThreads)];
      for_each_scale<kRows>(
          thread, [&](int i, int place) { rows[i] = scales_at(tile.row + place, kByBlock); });
      for_each_scale<kColumnScales>(thread, [&](int i, int place) {
        columns[i] = scales_at(tile.column + place * (kColumns / kColumnScales), !kByBlock);
      });
#pragma unroll 1
      for (int step = scheduler.first_step(), end = scheduler.end_step(); step < end; ++step) {
        StageScales& stage = shared.scales[state.stage()];
        state.wait_until_empty();
        for_each_scale<kRows>(thread, [&](int i, int place) {
          if (!kByBlock || params.scale_steps == 1) {
            rows[i].start_copy(&stage.rows[place], row_operand, step);
          } else if constexpr (kByBlock) {
            if (step % kMostScaleSteps == 0) rows[i].start_copies(stage.rows[place], step);
          }
        });
        for_each_scale<kColumnScales>(thread, [&](int i, int place) {
          columns[i].start_copy(&stage.columns[place], column_operand, step);
        });
        state.full().arrive_after_copies();
        state.advance();
      }
    });
  }

  template <int kCount>
  static TT_DEVICE void for_each_scale(int thread, auto visit) {
#pragma unroll
    for (int i = 0; i < ceil_div(kCount, kScaleThreads); ++i) {
      const int place = i * kScaleThreads + thread;
      if (kCount % kScaleThreads == 0 || place < kCount) visit(i, place);
    }
  }

  // The first stage is full already.
  static TT_DEVICE void multiply(const GemmParams& params, Shared& shared, int steps, int warp,
                                 float gain, State& state, State& used,
                                 Accumulator<kColumns>& sums) {
    StepScales scales(params, gain);
    Tokens::fence(params);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = shared.stages[state.stage()];
      const StageScales& stage_scales = shared.scales[state.stage()];
      const Resident<kElement, kStepDepth, 0> rows(stage.rows[warp / 4], 0);
      if (!kByBlock) scales.read(stage_scales, warp, step);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        Accumulator<kPartColumns> step_sums;
        start_mma_transposed(step_sums, rows, stage.columns[part]);
        // All else happens here, out of the time between two MMAs. A stage is free once an MMA
        // is complete that follows the first use of its scales.
        if (part == 0 && kParts > 1 && step > 0) used.release_and_advance();
        // Before that branch, ptxas would wait for the scales ahead of the last wgmma.
        if (part == 0 && kByBlock) scales.read(stage_scales, warp, step);
        if (part == kParts - 1) {
          state.advance();
          if (step + 1 < steps) state.wait_until_full();
          Tokens::fence(params);
        }
        wait_mma<0>(step_sums);
        if (kParts == 1 && step > 0) used.release_and_advance();
        scales.promote(sums, part, step_sums);
      }
    }
    if (steps == 0) return;
    if (kParts == 1) sync_warpgroup(warp / 4);
    used.release_and_advance();
  }

  // For a warpgroup that has none of a tile's rows.
  static TT_DEVICE void skip(int steps, int warp, State& state, State& used) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      state.wait_until_full();
      sync_warpgroup(warp / 4);
      used.release_and_advance();
    }
  }

  static TT_DEVICE void consume(const GemmParams& params, Shared& shared,
                                const Scheduler& scheduler, int warp) {
    if (kFolded && !early_rows_fold_well(params.folding)) return;
    const int steps = ptx::uniform(scheduler.end_step() - scheduler.first_step());
    auto& terms = shared.column_terms[warp / 4];
    State state(shared.pipeline);
    State used(shared.pipeline);

    scheduler.serve([&](Tile tile) {
      if constexpr (kConfig.grouped && kByBlock) {
        if (tile.row + warp / 4 * kWarpgroupRows >= tile.end) return skip(steps, warp, state, used);
      }
      if (kFolded) state.wait_until_full();  // which shows that the tile's factors exist too
      const GemmResult& result = scheduler.result(tile);
      const BlockMatrix& weights = scheduler.weights(tile);
      const Epilogue epilogue = [&]() -> Epilogue {
        if constexpr (kByBlock) {
          return {params, result, weights, tile, warp};
        } else {
          return {params, result, tile, warp};
        }
      }();
      if constexpr (kFolded) {
        sync_warpgroup(warp / 4);  // the last tile has done with its factors
#pragma unroll
        for (int first = 0; first < kColumns; first += kWarpgroupThreads) {
          const int column = first + threadIdx.x % kWarpgroupThreads;
          const int token = min(tile.column + column, result.tokens - 1);
          ptx::copy_word(terms + column, params.fold.operands[0].factors + token, 4);
        }
      } else if (steps > 0) {
        state.wait_until_full();
      }

      Accumulator<kColumns> sums = {};
      float gain = 1;
      if constexpr (kByBlock) gain = epilogue.gain();
      multiply(params, shared, steps, warp, gain, state, used, sums);
      if constexpr (kFolded) {
        ptx::wait_for_copies();
        sync_warpgroup(warp / 4);
        const float* const factors = terms + fragment_column(ptx::fresh_lane());
        epilogue.write(sums, shared.staging,
                       [&](float sum, int token) { return sum * factors[token]; });
      } else if constexpr (kByBlock) {
        epilogue.write(sums, shared.staging, terms);
      } else {
        epilogue.add_splits_and_write(sums, shared.staging, shared.stages, shared.splits_delivered);
      }
    });
    ptx::wait_for_store_reads<0>();
  }
};

}  // namespace truetile::kernels::sm90
