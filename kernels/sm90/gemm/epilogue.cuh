// From a warpgroup's transposed sums to the result.
#pragma once

#include "common/gemm_result.cuh"
#include "sm90/gemm/tiles.cuh"
#include "sm90/tile.cuh"
#include "sm90/turns.cuh"

namespace truetile::kernels::sm90 {

using ResultStaging = SharedTile<kStagedTokens, kWarpgroupRows>;

// Made at the start of a tile, so that what it reads from memory has arrived by the end.
class Epilogue {
 public:
  // `warp` counts the block's consumer warps.
  TT_DEVICE Epilogue(const GemmParams& params, TileCorner corner, int warp)
      : params_(params),
        result_(params.result),
        corner_(corner),
        tokens_(smaller(params.tiling.tile_tokens, result_.tokens - corner.token)),
        warp_(warp),
        factor_(factor_of(result_)),
        bias_{bias_of(result_, feature(0)), bias_of(result_, feature(1))} {}

  TT_DEVICE int feature(int row) const {
    return corner_.feature + warp_ * kWarpRows + fragment_row(row, ptx::fresh_lane());
  }

  // Through shared memory and TMA where the result allows it. `staging` is the warpgroup's own.
  template <int kTokens>
  TT_DEVICE void write(Accumulator<kTokens>& sums, ResultStaging* staging) const {
    if constexpr (kTokens >= kStagedTokens) {
      if (params_.result_is_mapped && result_.element == Element::bfloat16) {
        return write_staged<Element::bfloat16>(sums, *staging);
      }
      if (params_.result_is_mapped) return write_staged<Element::float16>(sums, *staging);
    }
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) write_group(group_of(sums, group), group);
    __syncwarp();
  }

  // Adds the sums of a cluster's splits of K, in a fixed order. The groups of eight tokens are dealt
  // out among the blocks, and `inbox` may be any shared memory that the mainloop has done with.
  template <int kTokens, int kPair>
  TT_DEVICE void add_splits_and_write(Accumulator<kTokens>& sums, const TileWalk<kPair>& walk,
                                      int splits, float4* inbox) const {
    constexpr int kThreads = kGemmWarpgroups * kWarpgroupThreads;
    inbox += warp_ * kWarpThreads + ptx::lane();
    ptx::cluster_sync();
    int owner = 0;
    u32 slot = ptx::shared_address(inbox + walk.split() * kThreads);
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      const u32 address = ptx::address_in_block(slot, owner * kPair + walk.place_in_pair());
      if (group * 8 < tokens_) ptx::store_in_cluster(address, group_of(sums, group));
      if (++owner == splits) {
        owner = 0;
        slot += splits * kThreads * sizeof(float4);
      }
    }
    ptx::cluster_sync();
    for (int group = walk.split(); group * 8 < tokens_; group += splits) {
      float4 sum = {};
      for (int split = 0; split < splits; ++split, inbox += kThreads) {
        const float4 part = *inbox;
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      write_group(sum, group);
    }
    __syncwarp();
  }

  // The share of add_splits_and_write() that falls to the other warps.
  static TT_DEVICE void witness_splits() {
    ptx::cluster_sync();
    ptx::cluster_sync();
  }

 private:
  TT_DEVICE float finish(float sum, int row) const { return fmaf(sum, factor_, bias_[row]); }

  template <int kTokens>
  static TT_DEVICE float4 group_of(Accumulator<kTokens>& sums, int group) {
    return {sums.at(0, 2 * group), sums.at(0, 2 * group + 1), sums.at(1, 2 * group),
            sums.at(1, 2 * group + 1)};
  }

  TT_DEVICE void write_group(float4 sums, int group) const {
    const float values[kThreadRows][2] = {{sums.x, sums.y}, {sums.z, sums.w}};
    const int first_token = group * 8 + fragment_column();
    const int first_feature = feature(0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      const int token = first_token + i / 2;
      const int feature = first_feature + 8 * row;
      write_if(token < tokens_ && feature < result_.features, result_,
               (corner_.token + token) * result_.row_stride + feature, finish(values[row][i / 2], row));
    }
  }

  template <Element kElement, int kTokens>
  TT_DEVICE void write_staged(Accumulator<kTokens>& sums, ResultStaging& staging) const {
    const int consumer = warp_ / 4;
    const int lane = ptx::fresh_lane();
    Operand<kTokens> rounded;
    sums.for_each([&](float& sum, int row, int) { sum = finish(sum, row); });
    sums.template round_into<kElement>(rounded);
#pragma unroll
    for (int first = 0; first < kTokens; first += kStagedTokens) {
      if (first >= tokens_) break;
      ptx::wait_for_store_reads<0>();
      sync_warpgroup(consumer);
#pragma unroll
      for (int token = 0; token < kStagedTokens; token += kMmaDepth) {
        const auto& slice = rounded.slices[(first + token) / kMmaDepth];
        ptx::store_matrices_transposed(staging.slice_address(token, warp_ % 4 * kWarpRows, lane),
                                       {slice[0], slice[2], slice[1], slice[3]});
      }
      ptx::fence_async_proxy();
      sync_warpgroup(consumer);
      if (warp_ % 4 == 0 && ptx::elect_one()) {
        ptx::tma_store(params_.result_map, {corner_.feature + consumer * kWarpgroupRows, corner_.token + first},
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
  float factor_;
  float bias_[kThreadRows];
};

}  // namespace truetile::kernels::sm90
