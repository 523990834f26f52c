// One warp's rounds of weights in the skinny product, over all its block's passes. They go through
// two stages, in parts: a whole round of FP4, or half the features of a round of FP8.
#pragma once

#include "sm90/gemm/packed.cuh"

namespace truetile::kernels::sm90 {

TT_DEVICE int first_pass(const SkinnyParams& params) { return blockIdx.x * params.pass_features; }
TT_DEVICE int pass_step(const SkinnyParams& params) { return gridDim.x * params.pass_features; }

template <Format kFormat>
class SkinnyWeights {
 public:
  static constexpr int kRowBytes = step_bytes(kFormat);
  static constexpr int kPartFeatures = skinny_part_features(kFormat);
  static constexpr int kParts = kSkinnyFeatures / kPartFeatures;

  using Reader = BlockReader<kFormat, kPartFeatures>;
  using Tile = Reader::Tile;

  struct Control {
    Reader::Scales scales[kSkinnyStages];
    ptx::Mbarrier full[kSkinnyStages];
  };

  // Asking the L2 cache for the first part is harmless while the kernel before may still write.
  static TT_DEVICE void prefetch(const SkinnyParams& params, int first_step) {
    ptx::tma_prefetch(params.weight_maps[0], {first_step * kRowBytes, first_pass(params)});
    if (kParts == 2 && params.pass_features > kPartFeatures)
      ptx::prefetch_map(params.weight_maps[1]);
  }

  TT_DEVICE SkinnyWeights(const SkinnyParams& params, Tile (&stages)[kSkinnyStages],
                          Control& control, int first_step)
      : params_(params),
        stages_(stages),
        control_(control),
        first_step_(first_step),
        reader_(params.weights, fragment_row(0)) {
    begin_pass(first_pass(params));
    if (ptx::elect_one()) {
      for (auto& barrier : control.full) barrier.init(1 + kWarpThreads);
    }
  }

  // Starts to load the next part that has not been asked for.
  TT_DEVICE void fill(int stage) {
    if (step_ >= params_.steps) return;
    const int part = kParts == 1 ? 0 : part_;
    const int left = params_.pass_features - part * kPartFeatures;
    ptx::Mbarrier& full = control_.full[stage];
    if (ptx::elect_one()) {
      full.arrive_expecting(smaller(left, kPartFeatures) * kRowBytes);
      ptx::tma_load(stages_[stage].address(), params_.weight_maps[part],
                    {step_ * kRowBytes, feature_ + part * kPartFeatures}, full);
    }
    __syncwarp();
    auto& scales = control_.scales[stage];
    const int lane = ptx::fresh_lane();
    if constexpr (kParts == 1) {
      start_copies<kFormat>(params_.weights, params_.scale_blocks, scale_rows_, step_, scales,
                            lane);
    } else {
      const ScaleRow rows[] = {part == 0 ? scale_rows_[0] : scale_rows_[1]};
      start_copies<kFormat>(params_.weights, params_.scale_blocks, rows, step_, scales, lane);
    }
    full.arrive_after_copies();

    part_ = left > kPartFeatures;
    if (kParts == 2 && part_ == 1) return;
    step_ += kSkinnyWarps;
    if (step_ >= params_.steps) begin_pass(feature_ + pass_step(params_));
  }

  TT_DEVICE void wait() const { control_.full[stage()].wait(taken_ / kSkinnyStages % 2); }

  TT_DEVICE PackedBlock<kFormat> read(int tile) const {
    return reader_.read(stages_[stage()], control_.scales[stage()], 8 * tile);
  }

  // Whether the part's scales suit Decoder::quick_octet().
  TT_DEVICE bool decode_quickly() const {
    if constexpr (kFormat != Format::mxfp4) return kFormat == Format::nvfp4;
    const auto* const words =
        reinterpret_cast<const uint2*>(control_.scales[stage()]) + ptx::fresh_lane();
    const uint2 skewed = ScaleRow::any_skew(params_.weights) ? words[kWarpThreads] : uint2{};
    return !ptx::any_lane((words->x | words->y | skewed.x | skewed.y) & 0x80808080);
  }

  TT_DEVICE void refill_and_advance() {
    ptx::fence_async_proxy();
    __syncwarp();
    fill(stage());
    ++taken_;
  }

 private:
  TT_DEVICE int stage() const { return taken_ % kSkinnyStages; }

  TT_DEVICE void begin_pass(int first) {
    const int features = smaller(params_.pass_features, params_.result.features - first);
    feature_ = first;
    step_ = features > 0 ? first_step_ : params_.steps;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = i * kWarpThreads + ptx::fresh_lane();
      scale_rows_[i] =
          ScaleRow(params_.weights, first + row, row < features ? params_.scale_blocks : 0);
    }
  }

  static constexpr int kLaneRows = kSkinnyFeatures / kWarpThreads;

  const SkinnyParams& params_;
  Tile (&stages_)[kSkinnyStages];
  Control& control_;
  int first_step_;
  Reader reader_;
  u32 taken_ = 0;

  // The next part to load.
  int feature_;
  int step_;
  int part_ = 0;
  ScaleRow scale_rows_[kLaneRows];
};

}  // namespace truetile::kernels::sm90
