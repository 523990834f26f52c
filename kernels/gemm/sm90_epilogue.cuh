// From the sums of Hopper's wide and FP8 GEMM kernels to the result. An epilogue is made at the
// start of a tile, so that what it reads from memory has arrived by the end.
#pragma once

#include "core/sm90_tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/groups.cuh"
#include "gemm/sm90_scheduler.cuh"

namespace truetile::kernels::sm90 {

// In the result's map. A grouped kernel's slides, so that TMA clips at the end of the tile's rows.
template <GemmConfig kConfig>
TT_DEVICE ptx::BoxCorner place_in_map(const GemmResult& result, int token, int column) {
  if constexpr (!kConfig.grouped) return {column, token};
  return {column, kSlidingRows - result.tokens + token, 0, result.tokens};
}

template <GemmConfig kConfig>
TT_DEVICE bool gates(const GemmParams& params) {
  return kConfig.grouped && kConfig.transposed == Transposed::neither &&
         params.groups.gating.exists();
}

// For a tile whose rows are features.
template <GemmConfig kConfig>
class TransposingEpilogue {
  static constexpr int kTokens = kConfig.columns;
  static constexpr int kStagedTokens = kConfig.staged_columns();

 public:
  // It serves a float16 result too.
  using Staging = SmemTile<Element::bfloat16, kStagedTokens, kWarpgroupRows>[kConfig.warpgroups];
  using Sums = Accumulator<kTokens>;

  // `warp` counts the CTA's consumer warps. The sums will have this `gain`.
  TT_DEVICE TransposingEpilogue(const GemmParams& params, const GemmResult& result,
                                TileCorner corner, int warp, float gain = 1)
      : params_(params),
        result_(result),
        corner_(corner),
        tokens_(min(params.tiling.tile_columns, result_.tokens - corner.column)),
        warp_(warp) {
    const Factor whole(result_, gain);
    first_factor_ = whole.first;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int feature =
          min(feature_at<kConfig>(params, first_feature() + 8 * row), result_.features - 1);
      factors_[row] = whole.second;
      if (kConfig.kernel == Gemm::folded) factors_[row] *= params.fold.operands[1].factors[feature];
      biases_[row] = bias_of(result_, feature);
    }
  }

  // Through shared memory and TMA where the result allows it. `adjust(sum, token)` gives a sum its
  // last factor, counting tokens from the thread's first.
  TT_DEVICE void write(Sums& sums, Staging& staging, auto adjust) const {
    apply_first_factor(sums);
    with_element(result_.element, [&]<Element kElement>() {
      if constexpr (kElement != Element::float32) {
        if constexpr (kConfig.grouped && kConfig.kernel != Gemm::folding) {
          if (gates<kConfig>(params_)) return write_gated<kElement>(sums, staging);
        }
        if (params_.result_is_mapped) return write_staged<kElement>(sums, staging, adjust);
      }
      DirectWriter<kElement> writer(*this, 0);
#pragma unroll
      for (int group = 0; group < kTokens / 8; ++group)
        writer.write(group_of(sums, group, adjust), 1);
    });
    __syncwarp();
  }

  // The same, after adding the sums of the cluster's splits of K if it has any. `stages` are those
  // of the mainloop, which then has no further tile.
  template <class Stages>
  TT_DEVICE void add_splits_and_write(Sums& sums, Staging& staging, Stages& stages,
                                      ptx::Mbarrier& delivered) const {
    static_assert(!kConfig.splits_k() ||
                  sizeof(Stages) >= (kTokens / 8 + kMostSplits - 1) * kGroupBytes);
    if (!kConfig.splits_k() || params_.tiling.splits == 1) return write(sums, staging, unadjusted);
    add_splits(sums, reinterpret_cast<float4*>(&stages), delivered);
  }

 private:
  static constexpr int kThreads = kConfig.warpgroups * kWarpgroupThreads;
  static constexpr u32 kGroupBytes = kThreads * sizeof(float4);  // the sums of eight tokens
  static constexpr auto unadjusted = [](float sum, int) { return sum; };

  TT_DEVICE int first_feature() const {
    return corner_.row + warp_ * kWarpRows + fragment_row(0, ptx::fresh_lane());
  }

  TT_DEVICE void apply_first_factor(Sums& sums) const {
    if (ptx::any_lane(first_factor_ != 1)) sums.scale_rows({first_factor_, first_factor_});
  }

  TT_DEVICE float finish(float sum, int row) const {
    return fmaf(sum, factors_[row], biases_[row]);
  }

  // The thread's two tokens of a group, for its first feature and then its second.
  static TT_DEVICE float4 group_of(Sums& sums, int group, auto adjust) {
    const auto at = [&](int row, int i) {
      return adjust(sums.at(row, 2 * group + i), 8 * group + i);
    };
    return {at(0, 0), at(0, 1), at(1, 0), at(1, 1)};
  }

  // For any result. Eight lanes write consecutive features.
  template <Element kElement>
  class DirectWriter {
   public:
    TT_DEVICE DirectWriter(const TransposingEpilogue& epilogue, int first_group)
        : epilogue_(epilogue) {
      const int token = 8 * first_group + fragment_column(ptx::fresh_lane());
      const int feature = epilogue.first_feature();
      next_ = row_of<kElement>(epilogue.result_, epilogue.corner_.column + token) + feature;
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
    const TransposingEpilogue& epilogue_;
    Stored<kElement>* next_;
    int tokens_left_[kThreadRows];
  };

  // The arithmetic for one load of the staging tile runs while TMA reads the one before.
  template <Element kElement>
  TT_DEVICE void write_staged(Sums& sums, Staging& all_staging, auto adjust) const {
    const int consumer = warp_ / 4;
    const auto& staging = all_staging[consumer];
#pragma unroll
    for (int first = 0; first < kTokens; first += kStagedTokens) {
      if (first >= tokens_) break;
      Operand<kStagedTokens> transposed;
#pragma unroll
      for (int group = 0; group < kStagedTokens / 8; ++group) {
        if (first + 8 * group >= kTokens) continue;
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
        if (first + token >= kTokens) continue;
        ptx::store_matrices_transposed(address + staging.offset(token, 0),
                                       transposed.slices[token / kMmaDepth]);
      }
      start_store(staging, first, corner_.row + consumer * kWarpgroupRows);
    }
  }

  // A thread's first row has gates, and its second their ups. Such a result is always mapped.
  template <Element kElement>
  TT_DEVICE void write_gated(Sums& sums, Staging& all_staging) const {
    constexpr int kAtOnce = 32;  // tokens, in the four matrices of one store
    using Tile = SmemTile<Element::bfloat16, kStagedTokens, kWarpgroupRows / 2>;
    const int consumer = warp_ / 4;
    const auto& staging = reinterpret_cast<const Tile&>(all_staging[consumer]);
#pragma unroll
    for (int first = 0; first < kTokens; first += kStagedTokens) {
      if (first >= tokens_) break;
      ptx::wait_for_store_reads<0>();
      sync_warpgroup(consumer);
      const u32 address = staging.place(ptx::fresh_lane(), warp_ % 4 * 8).address;
#pragma unroll
      for (int token = 0; token < kStagedTokens; token += kAtOnce) {
        if (first + token >= tokens_) break;
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float4 values = group_of(sums, (first + token) / 8 + i, unadjusted);
          const Gating& gating = params_.groups.gating;
          pairs[i] = ptx::pack<kElement>(gated(gating, finish(values.x, 0), finish(values.z, 1)),
                                         gated(gating, finish(values.y, 0), finish(values.w, 1)));
        }
        ptx::store_matrices_transposed(address + staging.row_offset(token), pairs);
      }
      start_store(staging, first, (corner_.row + consumer * kWarpgroupRows) / 2);
    }
  }

  // Of the staged tokens from the tile's `first` on, once the warpgroup has written them.
  TT_DEVICE void start_store(const auto& staging, int first, int column) const {
    ptx::fence_async_proxy();
    sync_warpgroup(warp_ / 4);
    if (warp_ % 4 == 0 && ptx::elect_one()) {
#pragma unroll
      for (int token = 0; token < kStagedTokens; token += kConfig.stored_tokens()) {
        if (first + token >= tokens_) break;
        ptx::tma_store(params_.result_map,
                       place_in_map<kConfig>(result_, corner_.column + first + token, column),
                       staging.address() + staging.offset(token, 0));
      }
      ptx::commit_stores();
    }
    __syncwarp();
  }

  // The groups of eight tokens are dealt out among the CTAs, and each is added in a fixed order.
  TT_DEVICE void add_splits(Sums& sums, float4* inbox, ptx::Mbarrier& delivered) const {
    constexpr int kAtOnce = kTokens <= 32 ? 2 : 4;
    const int splits = params_.tiling.splits;
    const int split = ptx::cluster_rank();
    const int groups = ceil_div(tokens_, 8);
    const int own_groups = ceil_div(groups - split, splits);
    inbox += warp_ * kWarpThreads + ptx::fresh_lane();
    if (warp_ == 0 && ptx::elect_one())
      delivered.arrive_expecting(own_groups * (splits - 1) * kGroupBytes);
    apply_first_factor(sums);
    ptx::cluster_sync_relaxed();

    int owner = 0;
    float4* slot = inbox + split * kThreads;
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      if (group >= groups) break;
      // The way between SMs is the bottleneck, also for what a CTA sends to itself.
      if (owner == split) {
        *slot = group_of(sums, group, unadjusted);
      } else {
        ptx::send_floats(ptx::address_in_cta(ptx::shared_address(slot), owner),
                         group_of(sums, group, unadjusted),
                         ptx::address_in_cta(delivered.address(), owner));
      }
      if (++owner == splits) {
        owner = 0;
        slot += splits * kThreads;
      }
    }

    with_element(result_.element, [&]<Element kElement>() {
      DirectWriter<kElement> writer(*this, split);
      delivered.wait(0);
#pragma unroll 1
      for (int first = 0; first < own_groups; first += kAtOnce) {
        float4 totals[kAtOnce] = {};
#pragma unroll 1
        for (int source = 0; source < splits; ++source) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            const float4 part =
                inbox[(min(first + i, own_groups - 1) * splits + source) * kThreads];
            float4& sum = totals[i];
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
          }
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) writer.write(totals[i], splits);  // which clips
      }
    });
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

// For a tile whose rows are tokens. Weights with one scale a row get it here.
template <GemmConfig kConfig>
class RowEpilogue {
  static constexpr int kFeatures = kConfig.columns;
  static constexpr int kPanelFeatures = 64;
  static constexpr int kBuffers = kConfig.staged_columns() / kPanelFeatures;

 public:
  using Staging =
      SmemTile<Element::bfloat16, kWarpRows, kPanelFeatures>[4 * kConfig.warpgroups][kBuffers];
  using Sums = Accumulator<kFeatures>;
  using Terms = float2[kFeatures];  // a factor and a bias for each feature

  TT_DEVICE RowEpilogue(const GemmParams& params, const GemmResult& result,
                        const BlockMatrix& weights, TileCorner corner, int warp)
      : params_(params),
        result_(result),
        weights_(weights),
        corner_(corner),
        warp_(warp),
        factor_(result_) {
    if (params.weights.format != Format::fp8_rowwise) return;
    u32 largest = 0;
#pragma unroll
    for (int first = 0; first < kFeatures; first += kWarpThreads)
      largest = ::max(largest, __float_as_uint(fabsf(scale_of(first + ptx::fresh_lane()))));
    gain_ = fminf(FloatScale{__uint_as_float(ptx::warp_max(largest))}.power(), 1);
  }

  // What the sums of such weights must have instead, so as to overflow only with the tile's result.
  TT_DEVICE float gain() const { return gain_; }

  // `terms` is the warpgroup's own.
  TT_DEVICE void write(Sums& sums, Staging& staging, Terms& terms) const {
    if (ptx::any_lane(factor_.first != 1)) sums.scale_rows({factor_.first, factor_.first});
    if (params_.weights.format == Format::fp8_rowwise || result_.bias.data != nullptr) {
      apply_terms(sums, terms);
    } else if (ptx::any_lane(factor_.second != 1)) {
      sums.scale_rows({factor_.second, factor_.second});
    }
    with_element(result_.element, [&]<Element kElement>() {
      if constexpr (kElement != Element::float32) {
        if (params_.result_is_mapped) return write_staged<kElement>(sums, staging);
      }
      write_directly<kElement>(sums);
    });
    __syncwarp();
  }

 private:
  TT_DEVICE float scale_of(int column) const {
    return *weights_.float_scale(min(feature_of(column), result_.features - 1), 0);
  }

  TT_DEVICE int feature_of(int column) const {
    return feature_at<kConfig>(params_, corner_.column + column);
  }

  TT_DEVICE void apply_terms(Sums& sums, Terms& terms) const {
    sync_warpgroup(warp_ / 4);  // the last tile has done with them
#pragma unroll
    for (int first = 0; first < kFeatures; first += kWarpgroupThreads) {
      const int column = first + threadIdx.x % kWarpgroupThreads;
      const float scale = params_.weights.format == Format::fp8_rowwise ? scale_of(column) : 1;
      if (column < kFeatures)
        terms[column] = {scale * inverse_of_power(gain_), bias_of(result_, feature_of(column))};
    }
    sync_warpgroup(warp_ / 4);
    const float2* const own = terms + fragment_column(ptx::fresh_lane());
    sums.for_each([&](float& sum, int, int index) {
      const float2 term = own[Sums::column_offset(index)];
      sum = fmaf(sum * term.x, factor_.second, term.y);
    });
  }

  template <Element kElement>
  TT_DEVICE void write_staged(const Sums& sums, Staging& staging) const {
    const auto store = [&]<int kColumns>(const Accumulator<kColumns>& values, int column) {
      Operand<kColumns> rounded;
      values.template round_into<kElement>(rounded);
      store_staged(rounded, staging[warp_], params_.result_map,
                   place_in_map<kConfig>(result_, corner_.row + warp_ * kWarpRows, 0), column);
    };
    if constexpr (kConfig.grouped) {
      if (gates<kConfig>(params_)) {
        Accumulator<kFeatures / 2> outputs;
#pragma unroll
        for (int i = 0; i < kFeatures / 4; ++i) {
          outputs.values[i] =
              gated(params_.groups.gating, sums.values[i], sums.values[i + kFeatures / 4]);
        }
        return store(outputs, corner_.column / 2);
      }
    }
    store(sums, corner_.column);
  }

  template <Element kElement>
  TT_DEVICE void write_directly(Sums& sums) const {
    const int lane = ptx::fresh_lane();
    const int feature = corner_.column + fragment_column(lane);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int token = corner_.row + warp_ * kWarpRows + fragment_row(row, lane);
      const int features = token < result_.tokens ? result_.features - feature : 0;
      Stored<kElement>* const destination = row_of<kElement>(result_, token) + feature;
#pragma unroll
      for (int index = 0; index < Sums::kPerRow; ++index) {
        const int column = Sums::column_offset(index);
        if (column < features) destination[column] = narrowed<kElement>(sums.at(row, index));
      }
    }
  }

  const GemmParams& params_;
  const GemmResult& result_;
  const BlockMatrix& weights_;
  TileCorner corner_;
  int warp_;
  Factor factor_;
  float gain_ = 1;
};

}  // namespace truetile::kernels::sm90
