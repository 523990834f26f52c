// The exact block-scaled product for up to 16 tokens, where the job is one read of the weights. It
// is a single launch with no scratch.
//
// Roles     none. A block takes up to 64 features in a pass, as tiles of eight, so that any N fills
//           the GPU evenly. Its warps take turns along K, a step each in a round. The weights are
//           mma's right operand, and the warp's own activations its left.
// Barriers  each warp loads for itself, and waits for the others only to add up a pass.
// Budget    8 KiB of weights and 4 KiB of activations a warp. The latter also carry its sums.
#pragma once

#include "common/gemm_result.cuh"
#include "ptx/mma.cuh"
#include "sm90/block.cuh"
#include "sm90/gemm/skinny_activations.cuh"
#include "sm90/gemm/skinny_weights.cuh"

namespace truetile::kernels::sm90 {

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

    activations.start_load(warp);
    weights.fill(0);
    __syncthreads();  // so that no warp's first part queues behind another's second
    weights.fill(1);
    for (int first = first_pass(params);;) {
      Sums sums = {};
      const auto add = [&](int start, int end) {
        for (int step = start + warp; step < end; step += kSkinnyWarps) {
          typename Activations::Octets octets;
          activations.finish_load(octets);
          activations.start_load(step + kSkinnyWarps);
          multiply_round(weights, octets, params.pass_features, sums);
        }
      };
      sum_in_parts(sums, params.steps, params.part_steps * kSkinnyWarps, add);
      add_warps_and_write(params, shared, first, warp, sums);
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

  using Weights = SkinnyWeights<kFormat>;
  using Activations = SkinnyActivations<kFormat>;
  using Sums = float[kTiles][4];

  struct Shared {
    Weights::Tile codes[kSkinnyWarps][kSkinnyStages];
    Activations::Buffer buffers[kSkinnyWarps];
    Weights::Control weights[kSkinnyWarps];
    Activations::Control activations[kSkinnyWarps];
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes() &&
                kConfig.shared_bytes() <= kMaxSharedBytes);

  static TT_DEVICE void multiply_round(Weights& weights, const Activations::Octets& activations,
                                       int features, Sums& sums) {
    constexpr int kPartTiles = Weights::kPartFeatures / 8;
    const auto multiply_part = [&](int first_tile, auto decode) {
#pragma unroll
      for (int tile = first_tile; tile < first_tile + kPartTiles; ++tile) {
        // Tiles between two of these tests overlap, and at worst two are multiplied in vain.
        const bool tests = tile == 2 || tile == 4 || tile == 7;
        if (tests && tile > first_tile && 8 * tile >= features) break;
        const auto block = weights.read(tile - first_tile);
#pragma unroll
        for (int i = 0; i < Activations::kOctets; ++i) {
          const Octet right = decode(block, i);
          const auto& upper = activations[0][i].pairs;
          const auto& lower = activations[1][i].pairs;
#pragma unroll
          for (int p = 0; p < 4; p += 2) {
            ptx::mma(sums[tile], {upper[p], lower[p], upper[p + 1], lower[p + 1]}, right.pairs[p],
                     right.pairs[p + 1]);
          }
        }
      }
    };
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += kPartTiles) {
      if (tile > 0 && 8 * tile >= features) break;
      weights.wait();
      if (weights.decode_quickly()) {
        multiply_part(tile, [](const auto& block, int i) { return block.quick_octet(i); });
      } else {
        multiply_part(tile, [](const auto& block, int i) { return block.octet(i); });
      }
      weights.refill_and_advance();
    }
  }

  // Warp w writes token w.
  static TT_DEVICE void add_warps_and_write(const SkinnyParams& params, Shared& shared, int first,
                                            int warp, const Sums& sums) {
    static_assert(kSkinnyWarps == kSkinnyTokens);
    const auto part = [&](int source, int token, int pair) -> float2& {
      auto& buffer =
          reinterpret_cast<float2(&)[kSkinnyTokens][kSkinnyFeatures / 2]>(shared.buffers[source]);
      return buffer[token][pair ^ token % 4 * 4];  // against bank conflicts
    };
    const GemmResult& result = params.result;
    const int lane = ptx::fresh_lane();
    const int feature = first + 2 * lane;
    const Factor factor(result);
    const float shortfall = Decoder<kFormat>::kShortfall * Activations::shortfall(params);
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
    const int end = smaller(first + params.pass_features, result.features);
    with_element(result.element, [&]<Element kElement>() {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (feature + i >= end) break;
        row_of<kElement>(result, warp)[feature + i] = narrowed<kElement>(
            fmaf(totals[i] * shortfall * factor.first, factor.second, biases[i]));
      }
    });
    __syncwarp();
  }
};

}  // namespace truetile::kernels::sm90
