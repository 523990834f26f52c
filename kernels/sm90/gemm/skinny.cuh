// The exact block-scaled product for up to 16 tokens, where the job is one read of the weights. It
// is a single launch with no scratch.
//
// Roles     none. A block takes up to 64 features in a pass, as tiles of eight, so that any N fills
//           the GPU evenly. Its warps take turns along K: in a round, each has 64 bytes of every
//           row. The weights are mma's right operand, and the warp's own activations its left.
// Barriers  each warp fills its own stages, and waits for the others only to add up a pass.
// Budget    128 registers: 32 of sums, and up to 32 of activations before and after widening.
#pragma once

#include "common/gemm_result.cuh"
#include "ptx/mma.cuh"
#include "sm90/block.cuh"
#include "sm90/gemm/scale_row.cuh"
#include "sm90/gemm/skinny_activations.cuh"
#include "sm90/tile.cuh"

namespace truetile::kernels::sm90 {

template <GemmConfig kConfig>
class SkinnyGemm {
 public:
  static TT_DEVICE void run(const SkinnyParams& params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    Stream weights(params, shared, warp);
    const Activations activations(params);
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    weights.start();

    for (int first = first_feature(params); first < params.result.features; first += feature_step(params)) {
      float sums[kSkinnyTiles][4] = {};
      for (int column = warp * kWarpColumns; column < params.columns; column += kRoundColumns) {
        typename Activations::Octets octets;
        activations.fetch(column + ptx::fresh_lane() % 4 * kLaneColumns, octets);
        weights.wait();
        multiply(weights, octets, params.pass_features, sums);
        weights.refill();
      }
      add_warps_and_write(params, shared, first, warp, sums);
    }
  }

 private:
  static constexpr Format kFormat = kConfig.format;
  static constexpr int kStages = kConfig.weight_stages;
  static constexpr int kWarps = kConfig.threads() / kWarpThreads;
  static constexpr int kLaneColumns = 16 * elements_per_byte(kFormat);
  static constexpr int kWarpColumns = 4 * kLaneColumns;
  static constexpr int kRoundColumns = kWarps * kWarpColumns;
  static constexpr int kOctets = kLaneColumns / 8;
  static constexpr int kLaneScales = ceil_div(kLaneColumns, block_size(kFormat));
  static constexpr int kScaleWords = scale_words(kFormat);

  using Decode = Decoder<kFormat>;
  using Activations = SkinnyActivations<kFormat, kOctets>;
  using Tile = SharedTile<kSkinnyFeatures, kSkinnyRowBytes / kElementBytes>;

  struct Shared {
    Tile codes[kWarps][kStages];
    u32 scales[kWarps][kStages][kScaleWords][kSkinnyFeatures];
    float2 parts[kWarps][kSkinnyTokens][kSkinnyPartFloats / 2];
    ptx::Mbarrier full[kWarps][kStages];
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes() && kConfig.shared_bytes() <= kMaxSharedBytes);

  static TT_DEVICE int first_feature(const SkinnyParams& params) { return blockIdx.x * params.pass_features; }
  static TT_DEVICE int feature_step(const SkinnyParams& params) { return gridDim.x * params.pass_features; }

  // What a lane holds of a tile: 16 bytes of one row.
  struct Packed {
    u32 codes[kOctets][Decode::kWords];
    u32 scales[kLaneScales];
  };

  // One warp's rounds of weights, over all its block's passes.
  class Stream {
   public:
    TT_DEVICE Stream(const SkinnyParams& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {
      const int row = fragment_row(0);
      const int quad_lane = ptx::lane() % 4;
      const u32 block = (warp * kWarpColumns + quad_lane * kLaneColumns) / block_size(kFormat);
      const u32 first_block = warp * kWarpColumns / block_size(kFormat) / 4 * 4;
      codes_offset_ = Tile::swizzled(row * kSkinnyRowBytes + quad_lane * 16);
      ptx::pin(codes_offset_);
#pragma unroll
      for (int i = 0; i < kLaneScales; ++i) {
        const u32 index = ScaleRow::skew(params.weights, row) + block - first_block + i;
        scale_offsets_[i] = scale_offset<kSkinnyFeatures>(row, index);
        ptx::pin(scale_offsets_[i]);
      }
      if (ptx::elect_one()) {
        ptx::prefetch_map(params.weight_map);
        for (auto& barrier : shared.full[warp]) barrier.init(1 + kWarpThreads);
        ptx::fence_barrier_init();
      }
      __syncwarp();
      begin_pass(first_feature(params));
      if (ptx::elect_one()) {
        for (int i = 0; i < (kConfig.knob & 3); ++i) {
          if (column_ + i * kRoundColumns < params.columns) ptx::tma_prefetch(params.weight_map, {(column_ + i * kRoundColumns) / elements_per_byte(kFormat), feature_});
        }
      }
      __syncwarp();
    }

    TT_DEVICE void start() {
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage) fill(stage);
    }

    TT_DEVICE void wait() const { shared_.full[warp_][stage()].wait(taken_ / kStages % 2); }

    TT_DEVICE Packed read(int tile) const {
      const auto* const scales = reinterpret_cast<const u8*>(shared_.scales[warp_][stage()]);
      Packed packed;
      ptx::load_four_words(packed.codes[0], shared_.codes[warp_][stage()].address() + codes_offset_ + 8 * tile * kSkinnyRowBytes);
#pragma unroll
      for (int i = 0; i < kLaneScales; ++i) packed.scales[i] = scales[scale_offsets_[i] + 8 * tile * sizeof(u32)];
      return packed;
    }

    TT_DEVICE bool scales_can_be_raised() const {
      if constexpr (kFormat != Format::mxfp4) return kFormat == Format::nvfp4;
      const auto* const words = reinterpret_cast<const uint2*>(shared_.scales[warp_][stage()]) + ptx::fresh_lane();
      const uint2 skewed = ScaleRow::any_skew(params_.weights) ? words[kWarpThreads] : uint2{};
      return !ptx::any_lane((words->x | words->y | skewed.x | skewed.y) & 0x80808080);
    }

    TT_DEVICE void refill() {
      __syncwarp();
      fill(stage());
      ++taken_;
    }

   private:
    static constexpr int kLaneRows = kSkinnyFeatures / kWarpThreads;

    TT_DEVICE int stage() const { return taken_ % kStages; }

    TT_DEVICE void begin_pass(int first) {
      const int features = smaller(params_.pass_features, params_.result.features - first);
      feature_ = first;
      column_ = features > 0 ? warp_ * kWarpColumns : params_.columns;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const int row = i * kWarpThreads + ptx::fresh_lane();
        const int blocks = ceil_div(params_.columns, block_size(kFormat));
        scale_rows_[i] = ScaleRow(params_.weights, first + row, row < features ? blocks : 0);
      }
    }

    TT_DEVICE void fill(int stage) {
      if (column_ >= params_.columns) return;
      ptx::Mbarrier& full = shared_.full[warp_][stage];
      if (ptx::elect_one()) {
        full.arrive_expecting(params_.pass_features * kSkinnyRowBytes);
        ptx::tma_load<kConfig.knob & 4>(shared_.codes[warp_][stage].address(), params_.weight_map,
                      {column_ / elements_per_byte(kFormat), feature_}, full);
      }
      __syncwarp();
      const int group = static_cast<u32>(column_) / block_size(kFormat) / 4;
#pragma unroll
      for (int word = 0; word < kScaleWords; ++word) {
        if (word == kScaleWords - 1 && !ScaleRow::any_skew(params_.weights)) break;
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          scale_rows_[i].start_copy(shared_.scales[warp_][stage][word][i * kWarpThreads + ptx::lane()],
                                    params_.weights.layout, group + word);
        }
      }
      full.arrive_after_copies();
      column_ += kRoundColumns;
      if (column_ >= params_.columns) begin_pass(feature_ + feature_step(params_));
    }

    const SkinnyParams& params_;
    Shared& shared_;
    int warp_;
    u32 codes_offset_;  // within a stage
    u32 scale_offsets_[kLaneScales];
    u32 taken_ = 0;

    // The next round to load.
    int feature_;
    int column_;
    ScaleRow scale_rows_[kLaneRows];
  };

  static TT_DEVICE void multiply(const Stream& weights, const typename Activations::Octets& activations,
                                 int features, float (&sums)[kSkinnyTiles][4]) {
    Packed next = weights.read(0);
    const auto multiply_with = [&](auto decode) {
#pragma unroll
      for (int tile = 0; tile < kSkinnyTiles; ++tile) {
        const Packed packed = next;
        if (tile + 1 < kSkinnyTiles) next = weights.read(tile + 1);
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          const Octet right = decode(packed.codes[i], packed.scales[i * kLaneScales / kOctets]);
          const auto& upper = activations[0][i].pairs;
          const auto& lower = activations[1][i].pairs;
#pragma unroll
          for (int p = 0; p < 4; p += 2) {
            ptx::mma(sums[tile], {upper[p], lower[p], upper[p + 1], lower[p + 1]}, right.pairs[p],
                     right.pairs[p + 1]);
          }
        }
        if (8 * (tile + 1) >= features) break;
      }
    };
    if (weights.scales_can_be_raised()) {
      multiply_with([](const u32* codes, u32 scale) {
        return Decode::tiny_octet(*codes).times(Decode::raised_scale(scale));
      });
    } else {
      multiply_with([](const u32* codes, u32 scale) { return Decode::octet(codes, Decode::scale(scale)); });
    }
  }

  // Warp w writes token w.
  static TT_DEVICE void add_warps_and_write(const SkinnyParams& params, Shared& shared, int first,
                                            int warp, float (&sums)[kSkinnyTiles][4]) {
    static_assert(kWarps == kSkinnyTokens);
    const GemmResult& result = params.result;
    const int lane = ptx::fresh_lane();
    const int feature = first + 2 * lane;
    const float factor = factor_of(result) * Decode::kShortfall;
    const float biases[] = {bias_of(result, feature), bias_of(result, feature + 1)};
    const bool two_terms = params.element == Element::float16;
    if (first != first_feature(params)) __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kSkinnyTiles; ++tile) {
      const float* const sum = sums[tile];
      float2* const part = &shared.parts[warp][lane / 4][4 * tile + lane % 4];
      *part = two_terms ? float2{sum[0] + sum[2], sum[1] + sum[3]} : float2{sum[0], sum[1]};
      if (result.tokens > 8) part[8 * kSkinnyPartFloats / 2] = {sum[2], sum[3]};
    }
    __syncthreads();
    if (warp >= result.tokens) return;
    float totals[2] = {};
#pragma unroll
    for (int source = 0; source < kWarps; ++source) {
      const float2 part = shared.parts[source][warp][lane];
      totals[0] += part.x;
      totals[1] += part.y;
    }
    const int end = smaller(first + params.pass_features, result.features);
    with_element(result.element, [&]<Element kElement>() {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (feature + i >= end) break;
        row_of<kElement>(result, warp)[feature + i] = narrowed<kElement>(fmaf(totals[i], factor, biases[i]));
      }
    });
    __syncwarp();
  }
};

}  // namespace truetile::kernels::sm90
