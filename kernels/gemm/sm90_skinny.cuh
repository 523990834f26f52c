// The exact block-scaled GEMM for Hopper, for up to 16 tokens. It is a single launch with no
// scratch, and fills the GPU without the wide kernel's sum across a cluster.
//
// With FP8 weights the bottleneck is one read of them. With FP4 weights and more than 8 tokens it
// is instruction issue, since an mma takes the issue time of about five other instructions.
//
// There are no roles. A CTA takes up to 64 features in a pass. The weights are the 8-wide right
// operand of mma.sync, so any number of features divides evenly among the SMs. The 16 warps divide
// K, a step of 128 each in a round, and wait for each other only to add up a pass.
//
// Each warp loads for itself by TMA, on barriers of its own, and its activations a round ahead.
// Plain loads left all warps waiting at once, and cp.async is 2 us slower at 16 tokens. A warp has
// 8 KiB for weights, and 4 KiB for activations, which later carry its sums.
#pragma once

#include "core/sm90_pipeline.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90_operands.cuh"
#include "ptx/warp.cuh"

namespace truetile::kernels::sm90 {

// One warp's rounds of weights in the skinny GEMM, over all its CTA's passes. They go through two
// stages, in parts: a whole round of FP4, or half the features of a round of FP8.
TT_DEVICE int first_pass(const SkinnyParams& params) { return blockIdx.x * params.pass_features; }
TT_DEVICE int pass_step(const SkinnyParams& params) { return gridDim.x * params.pass_features; }

template <Format kFormat, bool kRepacked>
class SkinnyWeights {
 public:
  static constexpr int kRowBytes = step_bytes(kFormat);
  static constexpr int kPartFeatures = skinny_part_features(kFormat);
  static constexpr int kParts = kSkinnyFeatures / kPartFeatures;

  using Reader = BlockReader<kFormat, kPartFeatures, kRepacked>;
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
      full.arrive_expecting(min(left, kPartFeatures) * kRowBytes);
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
      const ScaleRowOf<kFormat> rows[] = {part == 0 ? scale_rows_[0] : scale_rows_[1]};
      start_copies<kFormat>(params_.weights, params_.scale_blocks, rows, step_, scales, lane);
    }
    full.arrive_after_copies();

    part_ = left > kPartFeatures;
    if (kParts == 2 && part_ == 1) return;
    step_ += kSkinnyWarps;
    if (step_ >= params_.steps) begin_pass(feature_ + pass_step(params_));
  }

  TT_DEVICE void wait() const { control_.full[stage()].wait(taken_ / kSkinnyStages % 2); }

  TT_DEVICE Reader::Block read(int tile) const {
    return reader_.read(stages_[stage()], control_.scales[stage()], 8 * tile);
  }

  // Of the two features whose sums the lane holds.
  TT_DEVICE float2 float_scales(int tile) const {
    return reinterpret_cast<const float2*>(control_.scales[stage()])[4 * tile + ptx::lane() % 4];
  }

  // Whether the part's scales suit quick_octet().
  TT_DEVICE bool decode_quickly() const {
    if constexpr (kFormat != Format::mxfp4 || kRepacked) {
      return kFormat == Format::nvfp4 || has_float_scales(kFormat) || kRepacked;
    } else {
      const auto* const words =
          reinterpret_cast<const uint2*>(control_.scales[stage()]) + ptx::fresh_lane();
      const uint2 skewed = ScaleRow::any_skew(params_.weights) ? words[kWarpThreads] : uint2{};
      return !ptx::any_lane((words->x | words->y | skewed.x | skewed.y) & 0x80808080);
    }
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
    const int features = min(params_.pass_features, params_.result.features - first);
    feature_ = first;
    step_ = features > 0 ? first_step_ : params_.steps;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = i * kWarpThreads + ptx::fresh_lane();
      scale_rows_[i] = {params_.weights, first + row, row < features ? params_.scale_blocks : 0};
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
  ScaleRowOf<kFormat> scale_rows_[kLaneRows];
};

// One warp's activations in the skinny GEMM: loaded a round ahead as they are, and widened in the
// order of the weights' octets.
template <Format kWeights, bool kInterleaved>
class SkinnyActivations {
 public:
  static constexpr int kOctets = PackedBlock<kWeights, false>::kOctets;

  // The lane's 32 columns of its two tokens. Tokens past the last hold anything.
  using Octets = Octet[kThreadRows][kOctets];
  using Buffer = SmemTile<Element::bfloat16, kSkinnyTokens, kStepDepth>;  // or float16, or codes

  struct Control {
    u32 scales[scale_words(kWeights)][kSkinnyTokens];
    ptx::Mbarrier full;
  };

  static TT_DEVICE float gain(const SkinnyParams& params) {
    return params.activations.scales == nullptr ? 1 : Decoder<kWeights>::kMostGain;
  }

  // Whether their sums with FP8 codes could overflow, before the weights' scales shrink them.
  TT_DEVICE bool are_huge(const Octets& octets, float2 scales) const {
    if (source_.scales != nullptr)
      return ptx::any_lane(fmaxf(fabsf(scales.x), fabsf(scales.y)) > 0x1p100F);
    u32 largest = 0;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      if (fragment_row(row) >= params_.result.tokens) break;
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i)
        largest =
            ptx::larger_magnitude<Element::bfloat16>(largest, octets[row][i / 4].pairs[i % 4]);
    }
    const float2 both = pair_to_floats(largest);
    return ptx::any_lane(!(fabsf(both.x) + fabsf(both.y) < 0x1p110F));
  }

  TT_DEVICE SkinnyActivations(const SkinnyParams& params, Buffer& buffer, Control& control)
      : params_(params), source_(params.activations), buffer_(buffer), control_(control) {
    const int token = ptx::lane() % kSkinnyTokens;
    scale_row_ = {source_, token, token < params.result.tokens ? params.scale_blocks : 0};
    if (ptx::elect_one()) control.full.init(1 + kWarpThreads);
  }

  TT_DEVICE void start_load(int step) {
    if (step >= params_.steps) return;
    const bool plain = source_.scales == nullptr;
    const int row_bytes = plain ? kWidenedStepBytes : step_bytes(source_.format);
    if (ptx::elect_one()) {
      control_.full.arrive_expecting(params_.result.tokens * row_bytes);
      ptx::tma_load(buffer_.address(), params_.activation_map, {step * row_bytes}, control_.full);
      if (plain) {
        ptx::tma_load(buffer_.address() + Buffer::kPanelBytes, params_.activation_map,
                      {step * row_bytes + static_cast<int>(Buffer::kRowBytes)}, control_.full);
      }
    }
    __syncwarp();
    if (!plain) {
      // Each half of the warp takes one of a row's words.
      constexpr int kWords = scale_words(kWeights);
      const int lane = ptx::fresh_lane();
#pragma unroll
      for (int first = 0; first < kWords; first += 2) {
        const int word = first + lane / kSkinnyTokens;
        if (word >= kWords) break;
        u32& destination = control_.scales[word][lane % kSkinnyTokens];
        if constexpr (has_float_scales(kWeights)) {
          scale_row_.start_copy(&destination, source_, step);
        } else {
          scale_row_.template start_copy<false>(destination, source_, step * (kWords - 1) + word);
        }
      }
    }
    control_.full.arrive_after_copies();
    __syncwarp();
  }

  // After this the buffer is free. Returns the float32 scales of the lane's two tokens.
  TT_DEVICE float2 finish_load(Octets& octets) {
    control_.full.wait(parity_);
    parity_ ^= 1;
    const auto scale = [&](int row) {
      const bool scaled = has_float_scales(kWeights) && source_.scales != nullptr;
      return scaled ? __uint_as_float(control_.scales[0][fragment_row(row)]) : 1;
    };
    const float2 scales = {scale(0), scale(1)};
    if (params_.result.tokens > 8) {
      widen<2>(octets);
    } else {
      for (Octet& octet : octets[1]) octet = {};
      widen<1>(octets);
    }
    ptx::fence_async_proxy();
    __syncwarp();
    return scales;
  }

 private:
  template <int kRows>
  TT_DEVICE void widen(Octets& octets) const {
    if (source_.scales == nullptr) {
      widen_plain<kRows>(octets);
    } else if constexpr (kWeights == Format::nvfp4 || has_float_scales(kWeights)) {
      widen_codes<kWeights, kRows>(octets);
    } else {
      with_mx_format(source_.format,
                     [&]<Format kFormat>() { widen_codes<kFormat, kRows>(octets); });
    }
  }

  // float16 comes as two terms, of which the second takes the place of tokens 8 to 15.
  template <int kRows>
  TT_DEVICE void widen_plain(Octets& octets) const {
    const int lane = ptx::fresh_lane();
    const u32 start =
        Buffer::swizzled(Buffer::offset(fragment_row(0, lane), lane % 4 * 8 * kOctets));
#pragma unroll
    for (int i = 0; i < kRows * kOctets; ++i) {
      Octet& octet = octets[i / kOctets][i % kOctets];
      ptx::load_four_words(octet.pairs, buffer_.address() + (start ^ i % kOctets * 16) +
                                            Buffer::offset(i / kOctets * 8, 0));
      if (kInterleaved) octet = octet.interleaved();
    }
    if (kRows == 1 && params_.element == Element::float16) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) octets[1][i] = octets[0][i].split_float16();
    }
  }

  template <Format kFormat, int kRows>
  TT_DEVICE void widen_codes(Octets& octets) const {
    using Reader = BlockReader<kFormat, kSkinnyTokens>;
    const Reader reader(source_, fragment_row(0, ptx::fresh_lane()));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto block =
          reader.read(reinterpret_cast<const Reader::Tile&>(buffer_), control_.scales, 8 * row);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        if constexpr (kFormat == Format::nvfp4) {
          octets[row][i] =
              kInterleaved ? block.quick_octet(i) : block.quick_octet(i).deinterleaved();
        } else if constexpr (has_float_scales(kFormat)) {
          octets[row][i] = block.quick_octet(i);
        } else {
          octets[row][i] = block.template octet<kInterleaved>(i);
        }
      }
    }
  }

  const SkinnyParams& params_;
  const BlockMatrix& source_;
  Buffer& buffer_;
  Control& control_;
  ScaleRowOf<kWeights> scale_row_;
  u32 parity_ = 0;
};

template <GemmConfig kConfig>
class SkinnyGemm {
 public:
  static TT_DEVICE void run(const SkinnyParams& params) {
    Shared& shared = shared_memory<Shared>();
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    if (warp < params.steps && ptx::elect_one()) {
      Weights::prefetch(params, warp);
      if (warp == 0) ptx::prefetch_map(params.activation_map);
    }
    Weights weights(params, shared.codes[warp], shared.weights[warp], warp);
    Activations activations(params, shared.buffers[warp], shared.activations[warp]);
    ptx::fence_barrier_init();
    __syncwarp();
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();

    const GivenFactors factors(params.result);  // ahead of the queue that the weights make
    activations.start_load(warp);
    weights.fill(0);
    __syncthreads();  // so that no warp's first part queues behind another's second
    weights.fill(1);
    const float gain = factors.gain<kFormat>();
    for (int first = first_pass(params);;) {
      Sums sums = {};
      const auto add = [&](int start, int end) {
        for (int step = start + warp; step < end; step += kSkinnyWarps) {
          typename Activations::Octets octets;
          const float2 token_scales = activations.finish_load(octets);
          activations.start_load(step + kSkinnyWarps);
          const bool huge = has_float_scales(kFormat) && activations.are_huge(octets, token_scales);
          multiply_round(weights, gain, octets, token_scales, huge, params.pass_features, sums);
        }
      };
      sum_in_parts(sums, params.steps, params.part_steps * kSkinnyWarps, add);
      add_warps_and_write(params, shared, first, warp, sums, gain);
      first += pass_step(params);
      if (first >= params.result.features) break;
      ptx::fence_async_proxy();
      __syncthreads();
      activations.start_load(warp);
    }
  }

 private:
  static constexpr Format kFormat = kConfig.format;
  static constexpr int kTiles = kSkinnyFeatures / 8;

  using Weights = SkinnyWeights<kFormat, kConfig.repacked>;
  using Activations = SkinnyActivations<kFormat, Weights::Reader::Block::kInterleaves>;
  using Sums = float[kTiles][4];

  struct Shared {
    Weights::Tile codes[kSkinnyWarps][kSkinnyStages];
    Activations::Buffer buffers[kSkinnyWarps];
    Weights::Control weights[kSkinnyWarps];
    Activations::Control activations[kSkinnyWarps];
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes() &&
                kConfig.shared_bytes() <= kMaxSharedBytes);

  static TT_DEVICE void multiply_round(Weights& weights, float gain,
                                       const Activations::Octets& activations, float2 token_scales,
                                       bool huge, int features, Sums& sums) {
    constexpr int kPartTiles = Weights::kPartFeatures / 8;
    const auto multiply_part = [&]<bool kQuickly>(int first_tile) {
#pragma unroll
      for (int tile = first_tile; tile < first_tile + kPartTiles; ++tile) {
        // Tiles between two of these tests overlap, and at worst two are multiplied in vain.
        const bool tests = tile == 2 || tile == 4 || tile == 7;
        if (tests && tile > first_tile && 8 * tile >= features) break;
        const auto block = weights.read(tile - first_tile);
        float step_sums[4] = {};
#pragma unroll
        for (int i = 0; i < Activations::kOctets; ++i) {
          const Octet right = kQuickly ? block.quick_octet(i, gain) : block.octet(i);
          const auto& upper = activations[0][i].pairs;
          const auto& lower = activations[1][i].pairs;
#pragma unroll
          for (int p = 0; p < 4; p += 2) {
            ptx::mma(choose<has_float_scales(kFormat)>(step_sums, sums[tile]),
                     {upper[p], lower[p], upper[p + 1], lower[p + 1]}, right.pairs[p],
                     right.pairs[p + 1]);
          }
        }
        if constexpr (has_float_scales(kFormat)) {
          float2 scales = weights.float_scales(tile - first_tile);
          if (!kQuickly) scales = {FloatScale{scales.x}.rest(), FloatScale{scales.y}.rest()};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            sums[tile][i] = fmaf(step_sums[i] * (i < 2 ? token_scales.x : token_scales.y),
                                 i % 2 == 0 ? scales.x : scales.y, sums[tile][i]);
          }
        }
      }
    };
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += kPartTiles) {
      if (tile > 0 && 8 * tile >= features) break;
      weights.wait();
      if (weights.decode_quickly() && !huge) {
        multiply_part.template operator()<true>(tile);
      } else {
        multiply_part.template operator()<false>(tile);
      }
      weights.refill_and_advance();
    }
  }

  // Warp w writes token w.
  static TT_DEVICE void add_warps_and_write(const SkinnyParams& params, Shared& shared, int first,
                                            int warp, const Sums& sums, float gain) {
    static_assert(kSkinnyWarps == kSkinnyTokens);
    const auto part = [&](int source, int token, int pair) -> float2& {
      auto& buffer =
          reinterpret_cast<float2(&)[kSkinnyTokens][kSkinnyFeatures / 2]>(shared.buffers[source]);
      return buffer[token][pair ^ token % 4 * 4];  // against bank conflicts
    };
    const GemmResult& result = params.result;
    const int lane = ptx::fresh_lane();
    const int feature = first + 2 * lane;
    const Factor factor(result, gain * Activations::gain(params));
    const float biases[] = {bias_of(result, feature), bias_of(result, feature + 1)};
    const bool two_terms = params.element == Element::float16;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float* const sum = sums[tile];
      const int pair = 4 * tile + lane % 4;
      part(warp, fragment_row(0, lane), pair) =
          two_terms ? float2{sum[0] + sum[2], sum[1] + sum[3]} : float2{sum[0], sum[1]};
      if (result.tokens > 8) part(warp, fragment_row(1, lane), pair) = {sum[2], sum[3]};
    }
    __syncthreads();
    if (warp >= result.tokens) return;
    float totals[2] = {};
#pragma unroll
    for (int source = 0; source < kSkinnyWarps; ++source) {
      const float2 pair = part(source, warp, lane);
      totals[0] += pair.x;
      totals[1] += pair.y;
    }
    const int end = min(first + params.pass_features, result.features);
    with_element(result.element, [&]<Element kElement>() {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (feature + i >= end) break;
        row_of<kElement>(result, warp)[feature + i] =
            narrowed<kElement>(fmaf(totals[i] * factor.first, factor.second, biases[i]));
      }
    });
    __syncwarp();
  }
};

}  // namespace truetile::kernels::sm90
