// The grouped fast route for repacked MXFP4 weights, on Hopper's FP8 tensor cores. It computes the
// transposed result W A^T. The activations have been folded (fold.cuh). An expert's weights meet
// too few tokens to repay such a pass, so they are folded in registers, as wgmma's left operand.
//
// In each step, a row's four scales move into its codes relative to their largest, which multiplies
// the step's sums as they are promoted to float32. That is exact unless a block that is not zero
// lies too deep. Then the kernel refuses the call, and the exact kernel behind it serves.
//
// A tile has room for 288 tokens, since the mean of an expert's rows is often a power of two.
//
// Roles
// - Warp 0 draws the tiles, and loads the weights and their scales.
// - Warp 1 loads the tokens (sm90_groups.cuh), into the same pipeline.
// - Two consumer warpgroups have 64 features each. One folds and promotes while the other
//   multiplies. Registers hold the step's sums of only a part of the tokens at a time.
#pragma once

#include "gemm/fold.cuh"
#include "gemm/sm90_epilogue.cuh"
#include "gemm/sm90_fragments.cuh"
#include "gemm/sm90_groups.cuh"

namespace truetile::kernels::sm90 {

// A lane's share of a step's weights, as they are stored.
struct PackedStep {
  static constexpr int kBlocks = kStepDepth / block_size(Format::mxfp4);

  u32 codes[kBlocks][kThreadRows];
  u32 scales[kThreadRows];  // a byte for each block
};

class StepFolding {
 public:
  // The factors are this much too large, which keeps the least scale's a normal number.
  static constexpr int kGainPower = 38;

  explicit TT_DEVICE StepFolding(const PackedStep& step) : step_(step) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const u32 bytes = step.scales[row];
      const u32 pair = ptx::max_u16x2(bytes, bytes << 8);
      const u32 top = ::max(pair, pair << 16) >> 24;
      depths_[row] = top * kEachByte - bytes;
      factors[row] = __uint_as_float(top + kGainPower - kTopShift << 23);
    }
  }

  TT_DEVICE bool has_deep_block() const { return (deep_blocks(0) | deep_blocks(1)) != 0; }

  TT_DEVICE bool loses(int row) const {
    bool any = false;
#pragma unroll
    for (int block = 0; block < PackedStep::kBlocks; ++block)
      any |= (deep_blocks(row) >> 8 * block & 0x80) != 0 &&
             (step_.codes[block][row] & kMagnitudes) != 0;
    return any;
  }

  // The lane's even columns come first, as FoldedOperand::as_repacked has the activations.
  TT_DEVICE void fold(int block, u32 (&operand)[4]) const {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const u32 depth = ptx::pick_bytes(depths_[row], 0, 0x4440 + block);
      const u32 low = 0x6c686000 - depth * 0x08080800;  // the eight magnitudes, as e4m3
      const u32 high = 0x7c787470 - depth * 0x08080808;
      const u32 codes = step_.codes[block][row];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 signs = ptx::pick_bytes(codes << 4, codes, half == 0 ? 0x5140 : 0x7362);
        operand[2 * half + row] =
            ptx::pick_bytes(low, high, (codes & kMagnitudes) >> 16 * half) | (signs & kByteSigns);
      }
    }
  }

  float factors[kThreadRows];

 private:
  static constexpr int kTopShift = 6;    // which puts the largest code in e4m3's largest binade
  static constexpr int kMostDepth = 11;  // at which the least code is still normal
  static constexpr u32 kEachByte = 0x01010101;
  static constexpr u32 kByteSigns = 0x80808080;
  static constexpr u32 kMagnitudes = 0x77777777;

  // Repacked scales are at most 128, so no byte carries.
  TT_DEVICE u32 deep_blocks(int row) const {
    return depths_[row] + (127 - kMostDepth) * kEachByte & kByteSigns;
  }

  PackedStep step_;
  u32 depths_[kThreadRows];  // in binades, a byte for each block
};

template <GemmConfig kConfig>
class FoldingGemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    Shared& shared = shared_memory<Shared>();
    const Scheduler scheduler(params, shared.scheduler);
    const auto set_up = [&] {
      prefetch_maps(params.rows);
      prefetch_maps(params.columns);
      shared.pipeline.init(kConfig.warpgroups, 2);
      shared.scheduler.init(1);
    };
    const auto produce = [&](int warp) {
      if (!early_rows_fold_well(params.folding)) return;
      State state(shared.pipeline);
      if (warp == 0) {
        ptx::keep_one_lane();
        load_packed_weights<kConfig>(params, scheduler, state, shared.weights, shared.scales);
      } else {
        Tokens::template run<1>(params, scheduler, state, scheduler.end_step(),
                                [&](int stage) { return &shared.tokens[stage]; });
      }
    };
    run_roles<kConfig>(set_up, produce,
                       [&](int warp) TT_INLINE { consume(params, shared, scheduler, warp); });
  }

 private:
  static constexpr int kTokens = kConfig.columns;
  static constexpr int kStages = kConfig.row_stages;
  static constexpr int kMostPartTokens = 128;
  static constexpr int kBlocks = PackedStep::kBlocks;
  static constexpr Element kElement = Element::float8_e4m3;

  using Scheduler = GroupTileScheduler<kConfig>;
  using Tokens = TokenLoader<kConfig, 1>;
  using Epilogue = TransposingEpilogue<kConfig>;
  using State = PipelineState<kStages>;
  using WeightTile = FragmentReader<kConfig>::Tile;

  struct Shared {
    SmemTile<kElement, kTokens, kStepDepth> tokens[kStages];
    WeightTile weights[kStages];
    Epilogue::Staging staging;
    FragmentReader<kConfig>::Scales scales[kStages];
    float token_factors[kConfig.warpgroups][kTokens];
    Pipeline<kStages> pipeline;
    Scheduler::Shared scheduler;
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);

  // Where a lane's weights lie in the first stage.
  class Reader {
   public:
    TT_DEVICE Reader(const Shared& shared, int warp) {
      const int lane = ptx::fresh_lane();
      codes_ = shared.weights[0].address() +
               WeightTile::swizzled((warp * kWarpRows + lane % 16) * WeightTile::kRowBytes +
                                    lane / 16 * kRepackedBytes);
      scales_ = ScaleLayout{kBlocks, true}.offset(warp * kWarpRows + fragment_row(0, lane), 0);
      ptx::pin(codes_);
      ptx::pin(scales_);
    }

    // Scales past the last of `blocks` count as the least.
    TT_DEVICE PackedStep read(const Shared& shared, int stage, int blocks) const {
      PackedStep step;
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        ptx::load_matrices(reinterpret_cast<u32(&)[4]>(step.codes[block]),
                           (codes_ ^ block * kRepackedBytes) + stage * WeightTile::kBytes);
      }
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const u8* const word =
            shared.scales[stage].words + scales_ + ScaleLayout{kBlocks, true}.offset(8 * row, 0);
        step.scales[row] =
            *reinterpret_cast<const u32*>(word) & ptx::low_bits(8 * min(blocks, kBlocks));
      }
      return step;
    }

   private:
    u32 codes_;
    u32 scales_;
  };

  static TT_DEVICE void judge(const GemmParams& params, const StepFolding& folding,
                              int first_feature) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      if (first_feature + fragment_row(row, ptx::fresh_lane()) < params.result.features &&
          folding.loses(row))
        atomicOr(&params.folding.late->refused, 1);
    }
    __syncwarp();
  }

  template <int kWidth>
  static TT_DEVICE void multiply(const GemmParams& params, Shared& shared, int first_feature,
                                 int warp, State& state, Accumulator<kWidth>& sums) {
    constexpr int kParts = ceil_div(kWidth, kMostPartTokens);
    constexpr int kPart = kWidth / kParts;
    // Seeing that a part ignores the sums before it, ptxas would give it other registers, and
    // spill.
    const bool never = params.tiling.steps < 0;
    const Reader reader(shared, warp);
    int blocks = params.scale_blocks;
    PackedStep packed;
    const auto read_next = [&] {
      if (blocks > 0) state.wait_until_full();
      packed = reader.read(shared, state.stage(), blocks);
    };
    read_next();
#pragma unroll 1
    while (blocks > 0) {
      const StepFolding folding(packed);
      if (ptx::any_lane(folding.has_deep_block())) [[unlikely]]
        judge(params, folding, first_feature);
      const ptx::Descriptor tokens = descriptor_of(shared.tokens[state.stage()]);
      ptx::Mbarrier& used = state.empty();
      Operand<kStepDepth / 2> weights;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) folding.fold(block, weights.slices[block]);
      ptx::pin(weights.slices);
      Accumulator<kPart> step_sums;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        ptx::wgmma_fence();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          ptx::Wgmma<kPart, kElement>::template run<ptx::Major::k>(
              step_sums.values, weights.slices[block],
              tokens + (part * kPart * kStepDepth + block * kStepDepth / kBlocks),
              block > 0 || (part > 0 && never));
        }
        ptx::wgmma_commit();
        if (part == kParts - 1) {
          state.advance();
          blocks -= kBlocks;
          read_next();
        }
        wait_mma<0>(step_sums, weights);
        if (part == kParts - 1) State::release(used);
        step_sums.for_each([&](float value, int row, int index) {
          float& sum = sums.at(row, part * step_sums.kPerRow + index);
          sum = fmaf(value, folding.factors[row], sum);
        });
        ptx::pin(sums.values);
        ptx::pin(step_sums.values);
      }
    }
  }

  static TT_DEVICE void consume(const GemmParams& params, Shared& shared,
                                const Scheduler& scheduler, int warp) {
    if (!early_rows_fold_well(params.folding)) return;
    auto& token_factors = shared.token_factors[warp / 4];
    State state(shared.pipeline);
    scheduler.serve([&](ExpertTile tile) TT_INLINE {
      const GemmResult result = scheduler.result(tile);
      const Epilogue epilogue(params, result, tile, warp,
                              ptx::power_of_two(StepFolding::kGainPower));
      sync_warpgroup(warp / 4);  // the last tile has done with its factors
#pragma unroll
      for (int first = 0; first < kTokens; first += kWarpgroupThreads) {
        const int column =
            min(first + static_cast<int>(threadIdx.x % kWarpgroupThreads), kTokens - 1);
        ptx::copy_word(token_factors + column,
                       params.fold.operands[0].factors + min(tile.column + column, tile.end - 1),
                       4);
      }
      Accumulator<kTokens> sums = {};
      with_used_columns<kConfig>(params, tile, sums, [&](auto& used) TT_INLINE {
        multiply(params, shared, tile.row + warp * kWarpRows, warp, state, used);
      });
      ptx::wait_for_copies();
      sync_warpgroup(warp / 4);
      const float* const factors = token_factors + fragment_column(ptx::fresh_lane());
      epilogue.write(sums, shared.staging,
                     [&](float sum, int token) { return sum * factors[token]; });
    });
    __syncwarp();
    if (ptx::lane() == 0) ptx::count_down(&params.folding.late->rows_left, 1);
    ptx::wait_for_store_reads<0>();
  }
};

}  // namespace truetile::kernels::sm90
