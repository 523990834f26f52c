// From a stage of packed weights to wgmma's left operand, 16 rows a warp. Every instruction here
// counts: below 192 tokens the wide kernel is bound by their issue, not by its MMAs.
//
// A lane needs two neighbours of every eight values. Repacked weights have those in one word, which
// ldmatrix fetches. From plain ones a lane has to pick them.
//
//   instructions a pair   plain   repacked
//   FP8                   6       4
//   FP4                   5.75    3.75
#pragma once

#include "gemm/sm90_operands.cuh"
#include "gemm/sm90_scheduler.cuh"

namespace truetile::kernels::sm90 {

// A step's swizzled tiles that hold this `row`. Those past the last are replaced by the last. They
// meet codes of zero. Whether the step `exists` may be left open.
template <Format kFormat>
TT_DEVICE void copy_scale_tiles(const BlockMatrix& weights, u32 row, int step, bool exists,
                                u32 destination, ptx::Mbarrier& loaded) {
  constexpr int kGroups = kStepDepth / block_size(kFormat) / kSwizzleBlocks;
  const u32 groups = weights.layout.row_bytes / kSwizzleBlocks;
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    const u32 group = step * kGroups + i;
    const u64 tile =
        u64{row / kSwizzleRows} * groups + (i == 0 && exists ? group : min(group, groups - 1));
    ptx::bulk_load(destination + i * kSwizzleTileBytes, weights.scales + tile * kSwizzleTileBytes,
                   kSwizzleTileBytes, loaded, ptx::EvictionPolicy(false));
  }
}

// The role that draws the tiles and fills the stages of `codes`, and if those are repacked, of
// `scales`.
template <GemmConfig kConfig>
TT_DEVICE void load_packed_weights(const GemmParams& params, const auto& scheduler, auto state,
                                   auto* codes, auto* scales) {
  constexpr int kSteps = kConfig.stage_steps();
  constexpr int kTileBytes = sizeof(*scales) / kConfig.scale_tiles();
  const int scale_tiles = kConfig.kernel == Gemm::folding ? 1  // no gates, and no register to spare
                          : kConfig.grouped               ? 1 + params.groups.gating.in_halves()
                                                          : kConfig.scale_tiles();
  const u32 scale_bytes = kConfig.repacked ? kSteps * scale_tiles * kTileBytes : 0;
  scheduler.lead([&](auto tile, auto look_ahead) {
    const OperandBox box = scheduler.row_box(tile);
    const BlockMatrix& weights = scheduler.weights(tile);
#pragma unroll 1
    for (int step = scheduler.first_step(), end = scheduler.end_step(); step < end; ++step) {
      look_ahead(end - step);
      state.wait_until_empty();
      state.full().arrive_expecting(box.size * codes->kRowBytes + scale_bytes);
      scheduler.load_weights(box, &codes[state.stage()], step, codes->kRowBytes, state.full());
#pragma unroll
      for (int i = 0; i < (kConfig.repacked ? kConfig.scale_tiles() : 0); ++i) {
        if (i == scale_tiles) break;
        const int place = tile.row + i * (kConfig.grouped ? kConfig.gate_run() : kSwizzleRows);
        const int row = min(feature_at<kConfig>(params, place), params.result.features - 1);
#pragma unroll
        for (int own = 0; own < kSteps; ++own) {
          copy_scale_tiles<kConfig.format>(
              weights, row, kSteps * step + own, own == 0,
              ptx::shared_address(&scales[kSteps * state.stage() + own]) + i * kTileBytes,
              state.full());
        }
      }
      state.advance();
    }
  });
}

template <GemmConfig kConfig>
class FragmentReader {
  static constexpr Format kFormat = kConfig.format;
  static constexpr bool kRepacked = kConfig.repacked;
  static constexpr int kRows = kConfig.rows();
  static constexpr int kLaneBlocks = kStepDepth / block_size(kFormat) / 4;
  static constexpr bool kFloats = has_float_scales(kFormat);

  // Codes that are only shifted into place come out tiny, and a scale makes up for that. An MX
  // scale from 2 up has no room to, and takes a second multiplication. Repacked weights have none.
  static constexpr bool kTiny = kRepacked || is_fp4(kFormat);
  static constexpr bool kMayLackRoom = kFormat == Format::mxfp4 && !kRepacked;

  using Decode = Decoder<kFormat>;

 public:
  static constexpr int kRun = 32;  // the columns that give a lane an octet
  static constexpr int kPanelRuns = kPanelDepth / kRun;

  using Tile = SmemTile<info_of(kFormat).element, kRows, kConfig.stage_steps() * kStepDepth>;

  struct alignas(16) Scales {
    conditional_t<kRepacked, u8[kConfig.stage_scale_bytes()], u32[scale_words(kFormat)][kRows]>
        words;
  };

  // Each lane of a quad has a quarter of its two rows' scales, as pairs, or the whole of floats.
  struct StepScales {
    u32 factors[max(kLaneBlocks, 1)] = {};
    float rests[kThreadRows] = {};
    u32 bytes = 0;
    bool lack_room = false;  // anywhere in the warp
  };

  TT_DEVICE FragmentReader(const GemmParams& params, const BlockMatrix& matrix, int first_feature,
                           int warp, float gain)
      : gain_(gain) {
    const int lane = ptx::fresh_lane();
    const int row = warp * kWarpRows + fragment_row(0, lane);
    if constexpr (kRepacked) {
      codes_ = (warp * kWarpRows + lane % 16) * Tile::kRowBytes + lane / 16 * kRepackedBytes;
    } else {
      codes_ = row * Tile::kRowBytes + (is_fp4(kFormat) ? 0 : fragment_column(lane));
    }
    codes_ = Tile::swizzled(codes_);
    picks_ = lane % 4 * 0x11 + 0x40;
    ptx::pin(codes_);
    ptx::pin(picks_);
    const ScaleLayout tiles = {4 * kLaneBlocks, true};
#pragma unroll
    for (int i = 0; i < kLaneBlocks; ++i) {
      const int block = lane % 4 * kLaneBlocks + i;
      const auto place_of = [&](int further) -> u32 {
        const int feature = feature_at<kConfig>(params, first_feature + row + further);
        if (!kRepacked)
          return scale_place<kRows>(matrix, row + further, kConfig.grouped ? feature : row, block);
        if (!kConfig.grouped) return tiles.offset(first_feature % kSwizzleRows + row, block);
        const bool in_second_tile = further > 0 && params.groups.gating.in_halves();
        return tiles.offset(feature % kSwizzleRows + in_second_tile * kSwizzleRows, block);
      };
      scales_[i] = place_of(0);
      ptx::pin(scales_[i]);
      if constexpr (kConfig.grouped) {
        lower_scales_[i] = place_of(8);
        ptx::pin(lower_scales_[i]);
      }
    }
    if (kFloats) scales_[0] = row;
  }

  TT_DEVICE StepScales read(const Scales& stage) const {
    constexpr int kEightRows = 8 * (kRepacked ? 16 : sizeof(u32));
    StepScales scales;
#pragma unroll
    for (int i = 0; i < kLaneBlocks; ++i) {
      const u8* const bytes = reinterpret_cast<const u8*>(&stage);
      const u8* const upper = bytes + scales_[i];
      scales.bytes =
          (kConfig.grouped ? bytes[lower_scales_[i]] : upper[kEightRows]) * 0x10000 + upper[0];
      scales.factors[i] =
          kTiny ? Decode::quick_scales(scales.bytes, gain_) : Decode::two_scales(scales.bytes);
    }
    if constexpr (kFloats) {
      const FloatScale upper = {__uint_as_float(stage.words[0][scales_[0]])};
      const FloatScale lower = {__uint_as_float(stage.words[0][scales_[0] + 8])};
      scales = {{truncate_to_pair({upper.power(), lower.power()})}, {upper.rest(), lower.rest()}};
    }
    if constexpr (kMayLackRoom) {
      scales.lack_room = ptx::any_lane((scales.bytes & 0x00800080) != 0);
      if (scales.lack_room) scales.factors[0] = Decode::kTinyFactor;
    }
    return scales;
  }

  // `before(run)` is called when all of the panel's earlier runs are ready, and that one untouched.
  TT_DEVICE void widen(const Tile& tile, const StepScales& scales, int panel,
                       Operand<kPanelDepth>& operand, auto... before) const {
    auto& runs = reinterpret_cast<Operand<kRun>(&)[kPanelRuns]>(operand);
    const auto column = [&](int run) { return panel * kPanelDepth + run * kRun; };
    const auto address = [&](int run) {
      return tile.address() + codes_ ^ column(run) / elements_per_byte(kFormat);
    };
    u32 words[kPanelRuns][4];
#pragma unroll
    for (int run = 0; run < kPanelRuns; run += elements_per_byte(kFormat)) {
      if (kRepacked) ptx::load_matrices(words[run], address(run));
    }
#pragma unroll
    for (int run = 0; run < kPanelRuns; ++run) {
      (before(run), ...);
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const Octet octet = !kRepacked ? pick(address(run), 8 * row * Tile::kRowBytes)
                            : is_fp4(kFormat)
                                ? Decode::tiny_octet(words[0][2 * run + row])
                                : Decode::tiny_octet(words[run][row], words[run][2 + row]);
#pragma unroll
        for (int i = 0; i < 4; ++i) runs[run].slices[i / 2][i % 2 * 2 + row] = octet.pairs[i];
      }
      scale(runs[run], column(run) % kStepDepth, scales.factors);
      // One branch serves all the runs that nothing has used yet.
      constexpr bool kByRuns = sizeof...(before) > 0;
      if (kMayLackRoom && (kByRuns || run == kPanelRuns - 1) && scales.lack_room) [[unlikely]] {
#pragma unroll
        for (int each = kByRuns ? run : 0; each <= run; ++each)
          scale(runs[each], column(each) % kStepDepth, {Decode::two_scales(scales.bytes)});
      }
    }
    ptx::pin(operand.slices);
  }

 private:
  // The lane's pairs from a run of plain codes.
  TT_DEVICE Octet pick(u32 address, u32 further) const {
    if constexpr (is_fp4(kFormat)) {
      u32 words[4];
      ptx::load_four_words(words, address + further);
      return Decode::tiny_pairs(ptx::pick_bytes(ptx::pick_bytes(words[0], words[1], picks_),
                                                ptx::pick_bytes(words[2], words[3], picks_),
                                                0x5410));
    } else {
      Octet octet;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        octet.pairs[i] =
            Decode::unscaled_pair(ptx::load_half((address ^ i / 2 * 16) + i % 2 * 8 + further));
      return octet;
    }
  }

  static TT_DEVICE void scale(Operand<kRun>& operand, int first,
                              const u32 (&factors)[max(kLaneBlocks, 1)]) {
    u32 both = factors[0];
#pragma unroll
    for (int slice = 0; slice < kRun / kMmaDepth; ++slice) {
      if constexpr (!kFloats) {
        const int block = (first + slice * kMmaDepth) / block_size(kFormat);
        if (slice * kMmaDepth % block_size(kFormat) == 0)
          both = ptx::from_quad_lane(factors[block % kLaneBlocks], block / kLaneBlocks);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u16 factor = ptx::half_of(both, i % 2);
        u32& pair = operand.slices[slice][i];
        pair = ptx::multiply_bf16x2(pair, ptx::pair_of(factor, factor));
      }
    }
  }

  float gain_;
  u32 codes_;  // offsets within a stage
  u32 scales_[max(kLaneBlocks, 1)];
  u32 lower_scales_[max(kLaneBlocks, 1)];  // of the second row, which gating takes from elsewhere
  u32 picks_;                              // the lane's byte from each of two words
};

}  // namespace truetile::kernels::sm90
