// The exact block-scaled product. The weights stay packed until they are in registers, where they
// are widened to bfloat16 as wgmma's left operand. The activations come widened (widen.cuh).
//
// Roles     warp 0 loads the weights and warp 1 their scales, into one ring; warp 2 loads the
//           activations into another; two consumer warpgroups have 64 features each.
// Barriers  the two rings. Only warp 2 waits for the widening pass, so weights stream under it.
// Budget    a step is 128 of K, in two panels. A warpgroup widens one panel, 16 registers, while
//           the tensor cores multiply the one before.
#pragma once

#include "common/decode.cuh"
#include "common/fold_verdict.cuh"
#include "sm90/block.cuh"
#include "sm90/gemm/epilogue.cuh"
#include "sm90/ring.cuh"

namespace truetile::kernels::sm90 {

template <GemmConfig kConfig>
class ExactGemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      ptx::prefetch_map(params.weights);
      ptx::prefetch_map(params.activations);
      shared.weight_ring.init(4 * kGemmWarpgroups, 1 + kWarpThreads);
      shared.token_ring.init(kGemmWarpgroups);
    };
    const auto produce = [&](int warp) {
      const Walk walk(params.tiling, !folding_is_accurate(params.folding));
      if (warp == 0 && ptx::elect_one()) load_weights(params, shared, walk);
      if (warp == 1) load_scales(params, shared, walk);
      if (warp == 2 && ptx::elect_one()) load_activations(params, shared, walk);
      __syncwarp();
      if (params.tiling.splits > 1) walk.for_each([](TileCorner) { Epilogue::witness_splits(); });
    };
    run_roles<kConfig, false>(set_up, produce, [&](int warp) { consume(params, shared, warp); });
  }

 private:
  static constexpr Format kFormat = kConfig.format;
  static constexpr int kTokens = kConfig.tokens;
  static constexpr int kPair = kConfig.cluster_blocks;
  static constexpr int kRowBytes = kConfig.weight_row_bytes();
  static constexpr int kScaleWords = scale_words(kFormat);
  static constexpr int kLaneScales = kScaleWords - 1;  // for its 32 elements of a row

  using Walk = TileWalk<kPair>;
  using Decode = Decoder<kFormat>;
  using WeightCursor = RingCursor<kConfig.weight_stages>;
  using TokenCursor = RingCursor<kConfig.token_stages, kPair>;
  using WeightTile = SharedTile<kTileFeatures, kRowBytes / kElementBytes>;
  using TokenTile = SharedTile<kTokens, kPanelDepth>;
  using Scales = u32[kScaleWords][kTileFeatures];

  struct Rings {
    TokenTile tokens[kConfig.token_stages];
    WeightTile weights[kConfig.weight_stages];
  };

  struct Shared : Rings {
    Scales scales[kConfig.weight_stages];
    RingBarriers<kConfig.weight_stages> weight_ring;
    RingBarriers<kConfig.token_stages, kPair> token_ring;
  };
  static constexpr int kStagingBytes = kConfig.stages_result() ? 2 * sizeof(ResultStaging) : 0;
  static_assert(sizeof(Shared) + kStagingBytes <= kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);
  static_assert(sizeof(Rings) >= (kTokens / 8 + kMostClusterBlocks - 1) * 8 * kTileFeatures * 4,
                "the rings serve as the inbox of a split");

  static TT_DEVICE void load_weights(const GemmParams& params, Shared& shared, const Walk& walk) {
    WeightCursor cursor(shared.weight_ring);
    walk.for_each([&](TileCorner corner) {
      for (int step = walk.first_step(), end = walk.end_step(); step < end; ++step) {
        cursor.wait_until_empty();
        cursor.full().arrive_expecting(WeightTile::kBytes);
        ptx::tma_load(shared.weights[cursor.stage()].address(), params.weights,
                      {step * kRowBytes, corner.feature}, cursor.full());
        cursor.advance();
      }
    });
  }

  // Rows of scales are too short and too odd for TMA. They are copied in aligned words, so a row's
  // first scale lies this far into its first word.
  static TT_DEVICE u32 misalignment(const GemmParams& params, int feature) {
    return reinterpret_cast<u64>(params.scales + params.scale_layout.row_offset(feature)) % 4;
  }

  // Scales that do not exist, such as the padding of the swizzled layout, arrive as zero bytes.
  static TT_DEVICE void load_scales(const GemmParams& params, Shared& shared, const Walk& walk) {
    constexpr int kLaneRows = kTileFeatures / kWarpThreads;
    const bool aligned = (misalignment(params, 0) | misalignment(params, 1)) == 0;
    WeightCursor cursor(shared.weight_ring);
    walk.for_each([&](TileCorner corner) {
      const u8* rows[kLaneRows];
      int ends[kLaneRows];
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const int feature = corner.feature + i * kWarpThreads + ptx::lane();
        const u32 skipped = misalignment(params, feature);
        rows[i] = params.scales + params.scale_layout.row_offset(feature) - skipped;
        ends[i] = feature < params.result.features ? skipped + params.scale_blocks : 0;
      }
      for (int step = walk.first_step(), end = walk.end_step(); step < end; ++step) {
        cursor.wait_until_empty();
#pragma unroll
        for (int word = 0; word < kScaleWords; ++word) {
          if (word == kLaneScales && aligned) break;
          const int group = step * kLaneScales + word;
          const i64 offset = i64{group} * params.scale_layout.group_bytes();
#pragma unroll
          for (int i = 0; i < kLaneRows; ++i) {
            ptx::copy_word(&shared.scales[cursor.stage()][word][i * kWarpThreads + ptx::lane()],
                           rows[i] + offset, clamped(ends[i] - 4 * group, 0, 4));
          }
        }
        cursor.full().arrive_after_copies();
        cursor.advance();
      }
    });
  }

  static TT_DEVICE void load_activations(const GemmParams& params, Shared& shared,
                                         const Walk& walk) {
    // A tile's second half is the next tokens, or the second terms of the same ones.
    const int distance = params.tiling.tile_tokens == kTokens ? kTokens / 2 : params.result.tokens;
    TokenCursor cursor(shared.token_ring);
    ptx::wait_for_previous_grid();
    walk.for_each([&](TileCorner corner) {
      for (int panel = 2 * walk.first_step(), end = 2 * walk.end_step(); panel < end; ++panel) {
        cursor.wait_until_empty();
        cursor.full().arrive_expecting(TokenTile::kBytes);
        walk.load_halves(shared.tokens[cursor.stage()], params.activations,
                         {panel * kPanelDepth, corner.token}, distance, cursor.full());
        cursor.advance();
      }
    });
  }

  // What one lane holds of a step: in each of its two rows, 32 consecutive weights.
  struct Packed {
    u32 codes[kThreadRows][4][Decode::kWords];
    u32 scales[kThreadRows][kLaneScales];

    TT_DEVICE void widen_into(Operand<kPanelDepth>& operand, int panel) const {
#pragma unroll
      for (int i = 0; i < 2 * kThreadRows; ++i) {
        const int row = i % 2;
        const Octet octet =
            Decode::octet(codes[row][2 * panel + i / 2], scales[row][panel % kLaneScales]);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          operand.slices[i / 2 * 2 + pair / 2][pair % 2 * 2 + row] = octet.pairs[pair];
        }
      }
    }
  };

  class WeightReader {
   public:
    TT_DEVICE WeightReader(const GemmParams& params, TileCorner corner, int warp) {
      const int quad_lane = ptx::lane() % 4;
      const int first_row = warp * kWarpRows + fragment_row(0);
      codes_ = WeightTile::swizzled(first_row * kRowBytes + quad_lane * kRowBytes / 4);
#pragma unroll
      for (int i = 0; i < kThreadRows * kLaneScales; ++i) {
        const int row = first_row + i % 2 * 8;
        const u32 byte = misalignment(params, corner.feature + row) + quad_lane * kLaneScales + i / 2;
        scales_[i] = (byte / 4 * kTileFeatures + row) * 4 + byte % 4;
      }
    }

    TT_DEVICE Packed read(const WeightTile& tile, const Scales& scales) const {
      Packed packed;
#pragma unroll
      for (int i = 0; i < kThreadRows * Decode::kWords; ++i) {
        ptx::load_four_words(packed.codes[i % 2][i / 2 * 2],
                        tile.address() + (codes_ ^ i / 2 * 16) + i % 2 * 8 * kRowBytes);
      }
#pragma unroll
      for (int i = 0; i < kThreadRows * kLaneScales; ++i) {
        packed.scales[i % 2][i / 2] = Decode::scale(reinterpret_cast<const u8*>(scales)[scales_[i]]);
      }
      return packed;
    }

   private:
    u32 codes_;  // offsets within a stage
    u32 scales_[kThreadRows * kLaneScales];
  };

  static TT_DEVICE void consume(const GemmParams& params, Shared& shared, int warp) {
    const Walk walk(params.tiling, !folding_is_accurate(params.folding));
    const int steps = walk.end_step() - walk.first_step();
    const int first_of_pair = walk.first_of_pair();
    WeightCursor weights(shared.weight_ring);
    TokenCursor tokens(shared.token_ring);
    TokenCursor used_tokens(shared.token_ring);

    walk.for_each([&](TileCorner corner) {
      const Epilogue epilogue(params, corner, warp);
      const WeightReader reader(params, corner, warp);
      Accumulator<kTokens> sums = {};
      Operand<kPanelDepth> panels[2] = {};
      for (int step = 0; step < steps; ++step) {
        weights.wait_until_full();
        const Packed packed =
            reader.read(shared.weights[weights.stage()], shared.scales[weights.stage()]);
        weights.release_by_warp_and_advance();
#pragma unroll
        for (int panel = 0; panel < 2; ++panel) {
          packed.widen_into(panels[panel], panel);
          ptx::pin(panels[panel].slices);
          tokens.wait_until_full();
          finish_product<0>(sums, panels[1 - panel]);
          start_accumulating<Element::bfloat16, ptx::Major::k>(sums, panels[panel],
                                                           shared.tokens[tokens.stage()]);
          tokens.advance();
          if (step > 0 || panel > 0) used_tokens.release_and_advance(first_of_pair);
        }
      }
      finish_product<0>(sums, panels[1]);
      if (steps > 0) used_tokens.release_and_advance(first_of_pair);

      if (params.tiling.tile_tokens < kTokens) {
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) sums.values[i] += sums.values[i + kTokens / 4];
      }
      if (params.tiling.splits > 1) {
        epilogue.add_splits_and_write(sums, walk, params.tiling.splits,
                                      reinterpret_cast<float4*>(static_cast<Rings*>(&shared)));
      } else {
        epilogue.write(sums, reinterpret_cast<ResultStaging*>(&shared + 1) + warp / 4);
      }
    });
    ptx::wait_for_store_reads<0>();
  }
};

}  // namespace truetile::kernels::sm90
