// The tile scheduler and the epilogue that Hopper's wide and FP8 GEMM kernels share. The host
// launches no more clusters than keep the waves as few, because the power that further ones would
// draw buys clock speed.
#pragma once

#include "core/sm90_pipeline.cuh"
#include "core/sm90_tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/params.hpp"
#include "ptx/tma.cuh"

namespace truetile::kernels::sm90 {

struct TileCorner {
  int feature;
  int token;
};

// A cluster is either a pair of CTAs with the same tokens, or one CTA for each split of K.
template <int kPair>
class GemmTileScheduler {
 public:
  explicit TT_DEVICE GemmTileScheduler(const GemmTiling& tiling) : tiling_(tiling) {}

  TT_DEVICE u32 splits() const { return kPair == 1 ? tiling_.splits : 1; }
  TT_DEVICE int split() const { return kPair == 1 ? ptx::cluster_rank() : 0; }
  TT_DEVICE int first_step() const { return split() * tiling_.split_steps; }
  TT_DEVICE int end_step() const { return min(first_step() + tiling_.split_steps, tiling_.steps); }

  TT_DEVICE void for_each(auto visit) const {
    const u32 tiles = tiling_.feature_tiles * tiling_.token_tiles;
    const u32 group_tiles = tiling_.group * tiling_.feature_tiles;
#pragma unroll 1
    for (u32 tile = ptx::cluster_index(); tile < tiles; tile += ptx::cluster_count()) {
      const u32 first = tile / group_tiles * tiling_.group;
      const u32 size = min(tiling_.group, tiling_.token_tiles - first);
      const u32 rest = tile % group_tiles;
      visit(TileCorner{static_cast<int>(rest / size * kPair + blockIdx.x % kPair) * kTileFeatures,
                       static_cast<int>(first + rest % size) * tiling_.tile_tokens});
    }
  }

 private:
  const GemmTiling& tiling_;
};

// Loads a tile of activations in two halves, which start `distance` rows apart. Each CTA of a pair
// fetches one half for both.
template <int kPair, class Tile>
TT_DEVICE void load_halves(Tile& tile, const TensorMap& map, ptx::BoxCorner corner, int distance,
                           ptx::Mbarrier& loaded) {
  const auto address = [&](int half) {
    return ptx::shared_address(&tile) + half * sizeof(Tile) / 2;
  };
  const auto at = [&](int half) {
    return ptx::BoxCorner{corner.column, corner.row + half * distance};
  };
  if constexpr (kPair == 1) {
    ptx::tma_load(address(0), map, at(0), loaded);
    ptx::tma_load(address(1), map, at(1), loaded);
  } else {
    const int half = ptx::cluster_rank();
    ptx::tma_multicast<kPair>(address(half), map, at(half), loaded);
  }
}

// From a warpgroup's transposed sums to the result.
// It serves a float16 result too.
using ResultStaging = SmemTile<Element::bfloat16, kStagedTokens, kWarpgroupRows>;

// Made at the start of a tile, so that what it reads from memory has arrived by the end.
class Epilogue {
 public:
  // `warp` counts the CTA's consumer warps.
  TT_DEVICE Epilogue(const GemmParams& params, TileCorner corner, int warp)
      : params_(params),
        result_(params.result),
        corner_(corner),
        tokens_(min(params.tiling.tile_tokens, result_.tokens - corner.token)),
        warp_(warp) {
    const Factor whole(result_);
    const float factor = whole.second;
    const float* const feature_factors = params.fold.operands[1].factors;
    first_factor_ = whole.first;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int feature = min(first_feature() + 8 * row, result_.features - 1);
      factors_[row] = feature_factors == nullptr ? factor : factor * feature_factors[feature];
      biases_[row] = bias_of(result_, feature);
    }
  }

  // Through shared memory and TMA where the result allows it. `staging` is the warpgroup's own, and
  // `adjust(sum, token)` gives a sum its last factor, counting tokens from the thread's first.
  template <int kTokens>
  TT_DEVICE void write(Accumulator<kTokens>& sums, ResultStaging* staging, auto adjust) const {
    apply_first_factor(sums);
    with_element(result_.element, [&]<Element kElement>() {
      if constexpr (kTokens > kStagedTokens && kElement != Element::float32) {
        if (params_.result_is_mapped) return write_staged<kElement>(sums, *staging, adjust);
      }
      DirectWriter<kElement> writer(*this, 0);
#pragma unroll
      for (int group = 0; group < kTokens / 8; ++group)
        writer.write(group_of(sums, group, adjust), 1);
    });
    __syncwarp();
  }

  static constexpr auto unadjusted = [](float sum, int) { return sum; };

 protected:
  TT_DEVICE int first_feature() const {
    return corner_.feature + warp_ * kWarpRows + fragment_row(0, ptx::fresh_lane());
  }

  template <int kTokens>
  TT_DEVICE void apply_first_factor(Accumulator<kTokens>& sums) const {
    if (ptx::any_lane(first_factor_ != 1)) sums.scale_rows({first_factor_, first_factor_});
  }

  TT_DEVICE float finish(float sum, int row) const {
    return fmaf(sum, factors_[row], biases_[row]);
  }

  // The thread's two tokens of a group, for its first feature and then its second.
  template <int kTokens>
  static TT_DEVICE float4 group_of(Accumulator<kTokens>& sums, int group, auto adjust) {
    const auto at = [&](int row, int i) {
      return adjust(sums.at(row, 2 * group + i), 8 * group + i);
    };
    return {at(0, 0), at(0, 1), at(1, 0), at(1, 1)};
  }

  // For any result. Eight lanes write consecutive features.
  template <Element kElement>
  class DirectWriter {
   public:
    TT_DEVICE DirectWriter(const Epilogue& epilogue, int first_group) : epilogue_(epilogue) {
      const int token = 8 * first_group + fragment_column(ptx::fresh_lane());
      const int feature = epilogue.first_feature();
      next_ = row_of<kElement>(epilogue.result_, epilogue.corner_.token + token) + feature;
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        tokens_left_[row] =
            feature + 8 * row < epilogue.result_.features ? epilogue.tokens_ - token : 0;
      }
    }

    TT_DEVICE void write(float4 sums, int groups_to_next) {
      const i64 stride = epilogue_.result_.row_stride;
      const float values[kThreadRows][2] = {{sums.x, sums.y}, {sums.z, sums.w}};
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const auto value = narrowed<kElement>(epilogue_.finish(values[row][i], row));
          if (i < tokens_left_[row]) next_[i * stride + 8 * row] = value;
        }
        tokens_left_[row] -= 8 * groups_to_next;
      }
      next_ += 8 * groups_to_next * stride;
    }

   private:
    const Epilogue& epilogue_;
    Stored<kElement>* next_;
    int tokens_left_[kThreadRows];
  };

  // The arithmetic for one load of the staging tile runs while TMA reads the one before.
  template <Element kElement, int kTokens>
  TT_DEVICE void write_staged(Accumulator<kTokens>& sums, ResultStaging& staging,
                              auto adjust) const {
    const int consumer = warp_ / 4;
#pragma unroll
    for (int first = 0; first < kTokens; first += kStagedTokens) {
      if (first >= tokens_) break;
      Operand<kStagedTokens> transposed;
#pragma unroll
      for (int group = 0; group < kStagedTokens / 8; ++group) {
        const float4 values = group_of(sums, first / 8 + group, adjust);
        auto& slice = transposed.slices[group / 2];
        slice[group % 2] = ptx::pack<kElement>(finish(values.x, 0), finish(values.y, 0));
        slice[group % 2 + 2] = ptx::pack<kElement>(finish(values.z, 1), finish(values.w, 1));
      }
      ptx::wait_for_store_reads<0>();
      sync_warpgroup(consumer);
      const u32 address = staging.slice_address(0, warp_ % 4 * kWarpRows, ptx::fresh_lane());
#pragma unroll
      for (int token = 0; token < kStagedTokens; token += kMmaDepth) {
        ptx::store_matrices_transposed(address + staging.offset(token, 0),
                                       transposed.slices[token / kMmaDepth]);
      }
      ptx::fence_async_proxy();
      sync_warpgroup(consumer);
      if (warp_ % 4 == 0 && ptx::elect_one()) {
        ptx::tma_store(params_.result_map,
                       {corner_.feature + consumer * kWarpgroupRows, corner_.token + first},
                       staging.address());
        ptx::commit_stores();
      }
      __syncwarp();
    }
  }

  const GemmParams& params_;
  const GemmResult& result_;
  TileCorner corner_;
  int tokens_;  // of the tile that exist
  int warp_;
  float first_factor_;
  float factors_[kThreadRows];
  float biases_[kThreadRows];
};

}  // namespace truetile::kernels::sm90
