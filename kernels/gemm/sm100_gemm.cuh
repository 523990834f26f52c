// The block-scaled GEMM on Blackwell's own instructions, for two operands in MXFP8, MXFP4 or NVFP4.
// The kernel is persistent and warp-specialised. A CTA has 128 tokens, one in each lane of tensor
// memory. Alone it takes 128 features, and in a pair 256, of which each CTA loads half.
//
// A step is 128 bytes of every row. Its scales go through the registers of a warp, so they may be
// in either layout and their padding may hold anything. The tensor cores copy them to tensor
// memory.
//
// Roles
// - Warps 0 to 7 are the epilogue. They take a whole tile into registers, and write it under the
//   next tile's MMAs.
// - Warps 8 to 11 take turns to load a step's scales, so that four steps are in flight.
// - Warp 12 issues the MMAs. One thread of warp 13 loads the codes by TMA.
//
// Barriers
// - pipeline carries the steps.
// - sums carries the accumulators, for each part of K: see core/long_sum.cuh.
//
// Budgets
// - Tensor memory holds a pair's accumulator or two of a single CTA's in 256 columns. Each stage
// has
//   columns of its own for scales, so that no copy overwrites what an MMA may be reading.
// - Shared memory holds six stages, or five of a pair's NVFP4.
// - An epilogue thread has 184 registers, of which a pair's sums take 128.
#pragma once

#include "core/sm100_pipeline.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/scale_tile.cuh"

namespace truetile::kernels::sm100 {

template <GemmConfig kConfig>
class Gemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      ptx::prefetch_map(params.tokens.codes);
      ptx::prefetch_map(params.features.codes);
      shared.pipeline.init(1, 1 + kClusterSize);
      shared.sums.init(8 * kClusterSize);
    };
    run_roles<kClusterSize>(shared.tmem, set_up, [&](int warp) {
      if (warp < 8) {
        ptx::grow_registers<184>();
        write_results(params, shared, warp / 4);
      } else if (warp < 12) {
        ptx::shrink_registers<104>();
        load_scales(params, shared, warp % kScaleWarps);
      } else {
        ptx::shrink_registers<40>();
        if (warp == 12 && rank_in<kClusterSize>() == 0) multiply(params, shared);
        if (warp == 13) load_codes(params, shared);
      }
    });
  }

 private:
  static constexpr Format kFormat = kConfig.format;
  static constexpr int kClusterSize = kConfig.cluster_size;
  static constexpr int kSide = kConfig.side();
  static constexpr int kStages = kConfig.stages();
  static constexpr int kAccumulators = 256 / kSide;
  static constexpr int kScaleWarps = 4;
  static constexpr int kMmaBytes = 32;
  static_assert(kStages >= kScaleWarps,
                "or a warp could mistake a stage's phase for an earlier one");

  // A step's tiles of scales: for every four blocks, one of the tokens and then those of the
  // features.
  static constexpr int kGroups = kConfig.step_blocks() / kSwizzleBlocks;
  static constexpr int kGroupTiles = 1 + kClusterSize;
  static constexpr int kScaleTiles = kGroups * kGroupTiles;

  static constexpr u32 scales_column(int stage, int tile) {
    return kAccumulators * kSide + (stage * kScaleTiles + tile) * kSwizzleBlocks;
  }
  static_assert(scales_column(kStages, 0) <= ptx::kTmemColumns);

  using Codes = SharedOperand<Element::float8_e4m3, Major::k, kLanes, kStepBytes>;  // as bytes

  struct Shared {
    Codes::Tile tokens[kStages];
    Codes::Tile features[kStages];
    uint4 scales[kStages][kScaleTiles][kWarpThreads];
    Pipeline<kStages> pipeline;
    Pipeline<kAccumulators> sums;
    u32 tmem;
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes());

  // Calls `visit` with the CTA's first token and the cluster's first feature. A few tiles of tokens
  // are walked together, so that a wave's operands stay in L2.
  static TT_DEVICE void for_each_tile(const GemmParams& params, auto visit) {
    constexpr u32 kGroup = 2048 / kSide;
    const u32 token_tiles = ceil_div<u32>(params.result.tokens, kSide);
    const u32 feature_tiles = ceil_div<u32>(params.result.features, kSide);
#pragma unroll 1
    for (u32 tile = blockIdx.x / kClusterSize; tile < token_tiles * feature_tiles;
         tile += gridDim.x / kClusterSize) {
      const u32 first = tile / (kGroup * feature_tiles) * kGroup;
      const u32 size = ::min(kGroup, token_tiles - first);
      const u32 rest = tile - first * feature_tiles;
      visit(static_cast<int>(first + rest % size) * kSide + rank_in<kClusterSize>() * kLanes,
            static_cast<int>(rest / size) * kSide);
    }
  }

  static TT_DEVICE void load_codes(const GemmParams& params, Shared& shared) {
    ptx::keep_one_lane();
    PipelineState<kStages> state(shared.pipeline);
    for_each_tile(params, [&](int token, int feature) {
      feature += rank_in<kClusterSize>() * kLanes;
#pragma unroll 1
      for (int step = 0; step < params.steps; ++step, state.advance()) {
        start_loading<kClusterSize>(state, 2 * Codes::Tile::kBytes);
        Codes{shared.tokens[state.stage()].address()}.load<kClusterSize>(
            params.tokens.codes, {step * kStepBytes, token}, state.full());
        Codes{shared.features[state.stage()].address()}.load<kClusterSize>(
            params.features.codes, {step * kStepBytes, feature}, state.full());
      }
    });
  }

  static TT_DEVICE void load_scales(const GemmParams& params, Shared& shared, int warp) {
    PipelineState<kStages> state(shared.pipeline);
    u32 turn = 0;
    for_each_tile(params, [&](int token, int feature) {
#pragma unroll 1
      for (int step = 0; step < params.steps; ++step, state.advance()) {
        if (turn++ % kScaleWarps != warp) continue;
        uint4 tiles[kScaleTiles];
#pragma unroll
        for (int i = 0; i < kScaleTiles; ++i) {
          const int block = step * kConfig.step_blocks() + i / kGroupTiles * kSwizzleBlocks;
          tiles[i] =
              i % kGroupTiles == 0
                  ? read_scales(params.tokens, params.result.tokens, params.blocks, token, block)
                  : read_scales(params.features, params.result.features, params.blocks,
                                feature + (i % kGroupTiles - 1) * kLanes, block);
        }
        state.wait_until_empty();
#pragma unroll
        for (int i = 0; i < kScaleTiles; ++i) {
          if (kFormat == Format::nvfp4) spoil_negatives(tiles[i]);
          ptx::store_four_words(ptx::shared_address(&shared.scales[state.stage()][i][ptx::lane()]),
                                {tiles[i].x, tiles[i].y, tiles[i].z, tiles[i].w});
        }
        ptx::fence_async_proxy();
        tell_leader<kClusterSize>(state.full());
      }
    });
  }

  // The scales of rows past the last reach only sums that are not written.
  static TT_DEVICE uint4 read_scales(const GemmOperand& operand, int rows, int blocks, int row,
                                     int block) {
    const BlockMatrix& source = operand.source;
    if (!operand.has_aligned_tiles || row >= rows || block + kSwizzleBlocks > blocks)
      return read_scale_tile(source, rows, blocks, row, block);
    return reinterpret_cast<const uint4*>(source.scales + row * source.layout.row_bytes +
                                          i64{block} * kSwizzleRows)[ptx::lane()];
  }

  static TT_DEVICE void multiply(const GemmParams& params, Shared& shared) {
    constexpr FormatInfo kInfo = info_of(kFormat);
    constexpr SharedTile kScaleLayout = {Major::k, sizeof(uint4), 8 * sizeof(uint4), 0};
    PipelineState<kStages> state(shared.pipeline);
    PipelineState<kAccumulators> sums(shared.sums);
    const auto add_step = [&](bool adds) {
      const int stage = state.stage();
      await(state.full(), state.parity());
#pragma unroll
      for (int i = 0; i < kScaleTiles; ++i)
        ptx::copy_scales<kClusterSize>(
            scales_column(stage, i),
            kScaleLayout.descriptor(ptx::shared_address(shared.scales[stage]),
                                    i * kSwizzleTileBytes));
#pragma unroll
      for (int byte = 0; byte < kStepBytes; byte += kMmaBytes) {
        const u32 block = byte * kConfig.step_blocks() / kStepBytes;
        const Instruction instruction = {
            kSide,
            kSide,
            {params.tokens.element, Major::k, block % kSwizzleBlocks},
            {params.features.element, Major::k, block % kSwizzleBlocks},
            kFormat == Format::nvfp4 ? Scale::ue4m3 : Scale::ue8m0};
        const u32 scales = scales_column(stage, block / kSwizzleBlocks * kGroupTiles);
        ptx::tmem_mma_scaled<kClusterSize, bits_of(kInfo.element), kInfo.block_columns>(
            sums.stage() * kSide, Codes{shared.tokens[stage].address()}(byte),
            Codes{shared.features[stage].address()}(byte), instruction.descriptor(), scales,
            scales + kSwizzleBlocks, adds || byte > 0);
      }
      ptx::commit<kClusterSize>(state.empty());
      state.advance();
    };
    for_each_tile(params, [&](int, int) {
#pragma unroll 1
      for (int first = 0; first < params.steps; first += params.part_steps, sums.advance()) {
        await(sums.empty(), sums.parity() ^ 1);
#pragma unroll 1
        for (int step = first; step < min(first + params.part_steps, params.steps); ++step)
          add_step(step > first);
        ptx::commit<kClusterSize>(sums.full());
      }
    });
  }

  // Each warpgroup takes one `half` of the features.
  static TT_DEVICE void write_results(const GemmParams& params, Shared& shared, int half) {
    constexpr int kSpans = kSide / 2 / Span::kColumns;
    const GemmResult& result = params.result;
    const Factor factor(result);
    PipelineState<kAccumulators> state(shared.sums);
    for_each_tile(params, [&](int token, int feature) {
      Span sums[kSpans];
      Carry<Span::kColumns> carry[kSpans];
#pragma unroll 1
      for (int first = 0;; first += params.part_steps) {
        await(state.full(), state.parity());
        read_tmem(sums, own_lanes(state.stage() * kSide + half * kSide / 2));
        tell_leader<kClusterSize>(state.empty());
        state.advance();
        if (params.steps <= params.part_steps) break;
        const bool last = first + params.part_steps >= params.steps;
#pragma unroll
        for (int i = 0; i < kSpans; ++i) carry[i].take(sums[i].values, first == 0, last);
        if (last) break;
      }

      token += threadIdx.x % kLanes;
      feature += half * kSide / 2;
#pragma unroll
      for (int i = 0; i < kSpans; ++i, feature += Span::kColumns) {
        Span& span = sums[i];
        if (factor.first != 1) span.scale(factor.first);
        span.scale(factor.second);
        if (result.bias.data != nullptr) {
          const float bias = bias_of(result, feature + ptx::lane());
#pragma unroll
          for (int j = 0; j < Span::kColumns; ++j) span.values[j] += ptx::from_lane(bias, j);
        }
        with_element(result.element, [&]<Element kElement>() {
          if (token < result.tokens)
            span.write<kElement, true>(row_of<kElement>(result, token) + feature,
                                       result.features - feature);
        });
        __syncwarp();
      }
    });
  }
};

}  // namespace truetile::kernels::sm100
