// The grouped GEMM of two 16-bit operands for Hopper. Like the wide kernel it computes W A^T, but
// the tensor cores read both operands from shared memory, which lets either be transposed:
//
//   transposed   rows of the tile              columns             for
//   neither      features of (N, K) weights    tokens              forward
//   weights      features of (K, N) weights    tokens              the gradient of the tokens
//   both         columns of the activations    those of dout       the gradient of the weights
//
// The last sums over an expert's rows, through sliding views that give zeros past their end.
//
// Roles
// - Warp 0 draws the tiles, and loads the rows. It also loads transposed columns.
// - Warps 1 to 3 load or gather the tokens (sm90_groups.cuh), into the same pipeline.
// - Two consumer warpgroups have 64 rows each.
#pragma once

#include "gemm/sm90_epilogue.cuh"
#include "gemm/sm90_groups.cuh"

namespace truetile::kernels::sm90 {

template <GemmConfig kConfig>
class PlainGemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    Shared& shared = shared_memory<Shared>();
    const Scheduler scheduler(params, shared.scheduler);
    const auto set_up = [&] {
      const int loaders = kSumsRows ? 0 : Tokens::threads(params);
      prefetch_maps(params.rows);
      prefetch_maps(params.columns);
      shared.pipeline.init(kConfig.warpgroups, 1 + loaders);
      shared.scheduler.init(loaders);
    };
    const auto produce = [&](int warp) {
      State state(shared.pipeline);
      if (warp == 0) {
        ptx::keep_one_lane();
        scheduler.lead([&](const ExpertTile& tile, auto look_ahead) {
          load(params, shared, scheduler, tile, state, look_ahead);
        });
      } else if constexpr (!kSumsRows) {
        Tokens::template run<1>(params, scheduler, state, scheduler.end_step(),
                                [&](int stage) { return &shared.stages[stage].columns; });
      }
    };
    run_roles<kConfig>(set_up, produce,
                       [&](int warp) { consume(params, shared, scheduler, warp); });
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kColumns = kConfig.columns;
  static constexpr int kPair = kConfig.cluster_size;
  static constexpr int kStages = kConfig.row_stages;
  static constexpr bool kRowsTransposed = kConfig.transposed != Transposed::neither;
  static constexpr bool kSumsRows = kConfig.transposed == Transposed::both;
  static_assert(kPlainDepth == kWarpgroupRows);

  using Scheduler = GroupTileScheduler<kConfig>;
  using Tokens = TokenLoader<kConfig, 3>;
  using Epilogue = TransposingEpilogue<kConfig>;
  using State = PipelineState<kStages, kPair>;

  struct Stage {
    SmemTile<kElement, kWarpgroupRows, kPlainDepth> rows[kConfig.warpgroups];
    SmemTile<kElement, kSumsRows ? kPlainDepth : kColumns, kSumsRows ? kColumns : kPlainDepth>
        columns;
  };

  struct Shared {
    Stage stages[kStages];
    Epilogue::Staging staging;
    Pipeline<kStages, kPair> pipeline;
    Scheduler::Shared scheduler;
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);

  static TT_DEVICE int steps_of(const GemmParams& params, const ExpertTile& tile) {
    return kSumsRows ? ceil_div(tile.depth.size(), kPlainDepth) : params.tiling.steps;
  }

  static TT_DEVICE void load(const GemmParams& params, Shared& shared, const Scheduler& scheduler,
                             const ExpertTile& tile, State& state, auto look_ahead) {
    const OperandBox box = scheduler.row_box(tile);
    const Placement depth = kSumsRows ? Placement::packed(tile.depth) : Placement{tile.expert};
#pragma unroll 1
    for (int step = 0, end = steps_of(params, tile); step < end; ++step, state.advance()) {
      Stage& stage = shared.stages[state.stage()];
      const auto transposed_at = [&](int column) {
        return ptx::BoxCorner{column, depth.origin + step * kPlainDepth, 0, depth.batch};
      };
      look_ahead(end - step);
      state.wait_until_empty();
      state.full().arrive_expecting(kSumsRows ? sizeof(stage) : box.size * stage.rows[0].kRowBytes);
      if constexpr (kRowsTransposed) {
#pragma unroll
        for (int i = 0; i < kConfig.warpgroups; ++i) {
          ptx::tma_load(stage.rows[i].address(), params.rows.whole,
                        transposed_at(tile.row + i * kWarpgroupRows), state.full());
        }
      } else {
        scheduler.load_weights(box, stage.rows, step, kPlainDepth * sizeof(u16), state.full());
      }
#pragma unroll
      for (int i = 0; i < (kSumsRows ? stage.columns.kPanels : 0); ++i) {
        const int first = tile.column - tile.expert * params.groups.matrix_rows;
        load_shared_box<kPair>(
            i, stage.columns.address() + i * stage.columns.kPanelBytes, params.columns.whole,
            transposed_at(first + i * stage.columns.kPanelColumns), state.full());
      }
    }
  }

  // One step's MMAs are queued while those of the step before still run.
  template <int kWidth>
  static TT_DEVICE void multiply(const GemmParams& params, Shared& shared, int steps, int consumer,
                                 State& state, Accumulator<kWidth>& sums) {
    constexpr auto major = [](bool transposed) {
      return transposed ? ptx::Major::mn : ptx::Major::k;
    };
    const auto slice = [](const auto& tile, bool transposed, int k) {
      return descriptor_of(tile) + (transposed ? tile.offset(k, 0) : tile.offset(0, k));
    };
    ptx::Mbarrier* used = &state.empty();
    ptx::pin(sums.values);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      const Stage& stage = shared.stages[state.stage()];
      state.wait_until_full();
      Tokens::fence(params);
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < kPlainDepth; k += kMmaDepth) {
        ptx::Wgmma<kWidth, kElement>::template run<major(kSumsRows), major(kRowsTransposed)>(
            sums.values, slice(stage.rows[consumer], kRowsTransposed, k),
            slice(stage.columns, kSumsRows, k), true);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      State::release(*used, step > 0);
      used = &state.empty();
    }
    wait_mma<0>(sums);
    State::release(*used, steps > 0);
  }

  static TT_DEVICE void consume(const GemmParams& params, Shared& shared,
                                const Scheduler& scheduler, int warp) {
    State state(shared.pipeline);
    scheduler.serve([&](const ExpertTile& tile) {
      const GemmResult result = scheduler.result(tile);
      const Epilogue epilogue(params, result, tile, warp);
      Accumulator<kColumns> sums = {};
      with_used_columns<kConfig>(params, tile, sums, [&](auto& used) TT_INLINE {
        sum_in_parts(used, steps_of(params, tile), params.part_steps, [&](int first, int end) {
          multiply(params, shared, end - first, warp / 4, state, used);
        });
      });
      epilogue.write(sums, shared.staging, [](float sum, int) { return sum; });
    });
    ptx::wait_for_store_reads<0>();
  }
};

}  // namespace truetile::kernels::sm90
