// The exact block-scaled GEMM for Hopper, for any number of tokens. It computes the transposed
// result W A^T, in tiles of 128 features by 32 to 256 tokens. The weights stay packed until they
// are in registers, where they are widened to bfloat16 as wgmma's left operand. So they cross L2
// packed, and only the activations need a pass and scratch (widen.cuh).
//
// Reading the weights is the bottleneck with few tokens, and the tensor cores with many. A step is
// 128 of K, in two panels. A warpgroup widens one panel, 16 registers, while the tensor cores
// multiply the one before. Where tiles are few, K is split over a cluster and summed through its
// shared memory, with no scratch, no atomics and a fixed order. From 17 to 128 tokens, the widening
// pass and that sum add a fixed 8 us or so on an H100.
//
// Roles
// - Warp 0 loads the weights, and warps 2 and 3 their scales, into weight_pipeline.
// - Warp 1 loads the activations into token_pipeline. Only it waits for the widening pass, so the
//   weights stream under that.
// - Two consumer warpgroups have 64 features each. splits_delivered counts the bytes of the sums
//   that they receive from the cluster.
#pragma once

#include "core/sm90_pipeline.cuh"
#include "gemm/fold.cuh"
#include "gemm/sm90_operands.cuh"
#include "gemm/sm90_tile.cuh"

namespace truetile::kernels::sm90 {

struct SplitKEpilogue : Epilogue {
  using Epilogue::Epilogue;

  // Adds the sums of a cluster's splits of K, in a fixed order. The groups of eight tokens are
  // dealt out among the CTAs, and `inbox` may be any shared memory that the mainloop has done with.
  template <int kTokens>
  TT_DEVICE void add_splits_and_write(Accumulator<kTokens>& sums, float4* inbox,
                                      ptx::Mbarrier& delivered) const {
    constexpr int kThreads = kGemmWarpgroups * kWarpgroupThreads;
    constexpr u32 kGroupBytes = kThreads * sizeof(float4);
    const int splits = params_.tiling.splits;
    const int split = ptx::cluster_rank();
    const int groups = ceil_div(tokens_, 8);
    const int own_groups = ceil_div(groups - split, splits);
    inbox += warp_ * kWarpThreads + ptx::fresh_lane();
    if (warp_ == 0 && ptx::elect_one())
      delivered.arrive_expecting(own_groups * splits * kGroupBytes);
    apply_first_factor(sums);
    ptx::cluster_sync_relaxed();

    int owner = 0;
    u32 slot = ptx::shared_address(inbox) + split * kGroupBytes;
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      if (group >= groups) break;
      ptx::send_floats(ptx::address_in_cta(slot, owner), group_of(sums, group, unadjusted),
                       ptx::address_in_cta(delivered.address(), owner));
      if (++owner == splits) {
        owner = 0;
        slot += splits * kGroupBytes;
      }
    }

    with_element(result_.element, [&]<Element kElement>() {
      DirectWriter<kElement> writer(*this, split);
      delivered.wait(0);
#pragma unroll 1
      for (int group = 0; group < own_groups; ++group) {
        float4 sum = {};
#pragma unroll 2
        for (int source = 0; source < splits; ++source, inbox += kThreads) {
          const float4 part = *inbox;
          sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        writer.write(sum, splits);
      }
    });
  }
};

template <GemmConfig kConfig>
class WideGemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    if (leaves_to_fast_route(params.folding)) return;
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      ptx::prefetch_map(params.weight_map);
      ptx::prefetch_map(params.activation_map);
      shared.weight_pipeline.init(kGemmWarpgroups, 1 + kScaleThreads);
      shared.token_pipeline.init(kGemmWarpgroups);
      shared.splits_delivered.init(1);
    };
    const auto produce = [&](int warp) {
      if (warp >= 2) {
        load_scales(params, shared);
      } else if (ptx::elect_one()) {
        warp == 0 ? load_weights(params, shared) : load_activations(params, shared);
      }
    };
    run_roles<kConfig, false>(set_up, produce, [&](int warp) { consume(params, shared, warp); });
  }

 private:
  static constexpr Format kFormat = kConfig.format;
  static constexpr int kTokens = kConfig.tokens;
  static constexpr int kPair = kConfig.cluster_size;
  static constexpr int kRowBytes = step_bytes(kFormat);
  static constexpr int kScaleThreads = 2 * kWarpThreads;

  using Scheduler = GemmTileScheduler<kPair>;
  using Reader = BlockReader<kFormat, kTileFeatures>;
  using WeightState = PipelineState<kConfig.weight_stages>;
  using TokenState = PipelineState<kConfig.token_stages, kPair>;
  using WeightTile = Reader::Tile;
  using TokenTile = SmemTile<Element::bfloat16, kTokens, kPanelDepth>;

  struct Stages {
    TokenTile tokens[kConfig.token_stages];
    WeightTile weights[kConfig.weight_stages];
  };

  struct Shared : Stages {
    Reader::Scales scales[kConfig.weight_stages];
    Pipeline<kConfig.weight_stages> weight_pipeline;
    Pipeline<kConfig.token_stages, kPair> token_pipeline;
    ptx::Mbarrier splits_delivered;
  };
  static constexpr int kStagingBytes = kConfig.stages_result() ? 2 * sizeof(ResultStaging) : 0;
  static_assert(sizeof(Shared) + kStagingBytes <= kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);
  static_assert(sizeof(Stages) >= (kTokens / 8 + kMostSplits - 1) * 8 * kTileFeatures * 4,
                "the stages serve as the inbox of a split");

  static TT_DEVICE void load_weights(const GemmParams& params, Shared& shared) {
    const Scheduler scheduler(params.tiling);
    WeightState state(shared.weight_pipeline);
    scheduler.for_each([&](TileCorner corner) {
#pragma unroll 1
      for (int step = scheduler.first_step(), end = scheduler.end_step(); step < end; ++step) {
        state.wait_until_empty();
        state.full().arrive_expecting(WeightTile::kBytes);
        ptx::tma_load(shared.weights[state.stage()].address(), params.weight_map,
                      {step * kRowBytes, corner.feature}, state.full());
        state.advance();
      }
    });
  }

  static TT_DEVICE void load_scales(const GemmParams& params, Shared& shared) {
    constexpr int kThreadFeatures = kTileFeatures / kScaleThreads;
    const int thread = threadIdx.x % kScaleThreads;
    const Scheduler scheduler(params.tiling);
    WeightState state(shared.weight_pipeline);
    scheduler.for_each([&](TileCorner corner) {
      ScaleRow rows[kThreadFeatures];
#pragma unroll
      for (int i = 0; i < kThreadFeatures; ++i) {
        const int feature = corner.feature + i * kScaleThreads + thread;
        rows[i] = ScaleRow(params.weights, feature,
                           feature < params.result.features ? params.scale_blocks : 0);
      }
#pragma unroll 1
      for (int step = scheduler.first_step(), end = scheduler.end_step(); step < end; ++step) {
        state.wait_until_empty();
        start_copies<kFormat>(params.weights, params.scale_blocks, rows, step,
                              shared.scales[state.stage()], thread);
        state.full().arrive_after_copies();
        state.advance();
      }
    });
  }

  static TT_DEVICE void load_activations(const GemmParams& params, Shared& shared) {
    // A tile's second half is the next tokens, or the second terms of the same ones.
    const int distance = params.tiling.tile_tokens == kTokens ? kTokens / 2 : params.result.tokens;
    const Scheduler scheduler(params.tiling);
    TokenState state(shared.token_pipeline);
    scheduler.for_each([&](TileCorner corner) {
      ptx::wait_for_previous_grid();
#pragma unroll 1
      for (int panel = 2 * scheduler.first_step(), end = 2 * scheduler.end_step(); panel < end;
           ++panel) {
        state.wait_until_empty();
        state.full().arrive_expecting(TokenTile::kBytes);
        load_halves<kPair>(shared.tokens[state.stage()], params.activation_map,
                           {panel * kPanelDepth, corner.token}, distance, state.full());
        state.advance();
      }
    });
  }

  static TT_DEVICE void widen(const PackedBlock<kFormat> (&blocks)[kThreadRows], int panel,
                              Operand<kPanelDepth>& operand) {
#pragma unroll
    for (int i = 0; i < 2 * kThreadRows; ++i) {
      const int row = i % 2;
      const Octet octet = blocks[row].octet(2 * panel + i / 2);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        operand.slices[i / 2 * 2 + pair / 2][pair % 2 * 2 + row] = octet.pairs[pair];
      }
    }
  }

  static TT_DEVICE void consume(const GemmParams& params, Shared& shared, int warp) {
    const Scheduler scheduler(params.tiling);
    const int steps = scheduler.end_step() - scheduler.first_step();
    const Reader reader(params.weights, warp * kWarpRows + fragment_row(0));
    WeightState weights(shared.weight_pipeline);
    TokenState tokens(shared.token_pipeline);
    // A stage is free once the MMA that used it is complete: only then have its loads finished.
    WeightState used_weights(shared.weight_pipeline);
    TokenState used_tokens(shared.token_pipeline);
    const auto release_last_step = [&] {
      used_tokens.release_and_advance();
      used_weights.release_and_advance();
    };

    scheduler.for_each([&](TileCorner corner) {
      const SplitKEpilogue epilogue(params, corner, warp);
      Accumulator<kTokens> sums = {};
      sum_in_parts(sums, steps, params.part_steps, [&](int first, int end) {
        Operand<kPanelDepth> panels[2] = {};
        for (int step = 0; step < end - first; ++step) {
          weights.wait_until_full();
          const auto read = [&](int row) {
            return reader.read(shared.weights[weights.stage()], shared.scales[weights.stage()],
                               8 * row);
          };
          const PackedBlock<kFormat> blocks[] = {read(0), read(1)};
          weights.advance();
#pragma unroll
          for (int panel = 0; panel < 2; ++panel) {
            widen(blocks, panel, panels[panel]);
            ptx::pin(panels[panel].slices);
            tokens.wait_until_full();
            wait_mma<0>(sums, panels[1 - panel]);
            start_mma_accumulate<ptx::Major::k>(sums, panels[panel], shared.tokens[tokens.stage()]);
            tokens.advance();
            if (panel == 1) used_tokens.release_and_advance();
            if (panel == 0 && step > 0) release_last_step();
          }
        }
        wait_mma<0>(sums, panels[1]);
        if (steps > 0) release_last_step();
      });

      if (params.tiling.tile_tokens < kTokens) {
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) sums.values[i] += sums.values[i + kTokens / 4];
      }
      if (scheduler.splits() > 1) {
        epilogue.add_splits_and_write(sums,
                                      reinterpret_cast<float4*>(static_cast<Stages*>(&shared)),
                                      shared.splits_delivered);
      } else {
        epilogue.write(sums, reinterpret_cast<ResultStaging*>(&shared + 1) + warp / 4,
                       Epilogue::unadjusted);
      }
    });
    ptx::wait_for_store_reads<0>();
  }
};

}  // namespace truetile::kernels::sm90
