// The tiles of Hopper's GEMM kernels, and the cost model that chooses among them.
#pragma once

#include <algorithm>
#include <bit>
#include <ranges>

#include "ops/gemm/plan.hpp"

namespace truetile::gpu::sm90 {

using kernels::sm90::Gemm;
using kernels::sm90::GemmConfig;
using kernels::sm90::GemmTiling;

// Only the widest loads enough activations for a pair of CTAs to gain by sharing them.
inline constexpr std::array kTokenTiles = {32, 64, 128, 256};

// The cost model, in microseconds, as measured on an H100.
inline constexpr double kBytesPerMicrosecond = 2.7e6;
inline constexpr double kWideningStep = 0.53;  // a step of the wide kernel takes at least this
inline constexpr double kWideStep = 0.28;
inline constexpr double kWideStepPerToken = 4e-3;
inline constexpr double kFp8Step = 0.69;
inline constexpr double kEpiloguePerToken = 2e-2;  // up to a staged tile
inline constexpr double kSplitWave = 1.5;  // to start a cluster, and then to add up its splits
inline constexpr double kSplitPerToken = 1.2e-2;
inline constexpr double kFastLaunches = 11;  // what the fast route adds, whatever the size
inline constexpr double kLateRow = 3;        // for a warp to fold a row under the GEMM
inline constexpr double kLateRowPerStep = 0.09;

// Beyond it, rounding in the FP8 kernel's float32 sums could break the fast route's bound.
inline constexpr int64_t kMostFoldedDepth = 1 << 20;

inline constexpr int kTokenTilesInGroup = 8;
inline constexpr int kFewestStepsToFoldLate = 16;  // with 8, it costs 3%

inline int tiles_over(int64_t size, int64_t tile) { return static_cast<int>(ceil_div(size, tile)); }

inline GemmTiling gemm_tiling_of(const ScaledMmProblem& problem, const GemmConfig& config,
                                 int splits) {
  const int tile_tokens = config.tokens / problem.terms();
  const int steps = tiles_over(problem.k, kernels::kStepDepth);
  return {.feature_tiles =
              tiles_over(problem.n, int64_t{config.cluster_size} * kernels::sm90::kTileFeatures),
          .token_tiles = tiles_over(problem.m, tile_tokens),
          .tile_tokens = tile_tokens,
          .group = kTokenTilesInGroup,
          .steps = steps,
          .splits = splits,
          .split_steps = tiles_over(steps, splits)};
}

inline int64_t tile_count(const GemmTiling& tiling) {
  return int64_t{tiling.feature_tiles} * tiling.token_tiles;
}

// A cluster lies within one GPC, and those have 16 or 18 SMs.
inline int clusters_at_once(int ctas, int sms) {
  return std::max(1, ctas <= 2 ? sms / ctas : sms / 18 * (16 / ctas));
}

inline double tile_time(const GemmConfig& config, const GemmTiling& tiling) {
  const double step = config.kernel == Gemm::fp8
                          ? kFp8Step
                          : std::max(kWideningStep, kWideStep + kWideStepPerToken * config.tokens);
  const double epilogue =
      kEpiloguePerToken * std::min(config.tokens, kernels::sm90::kStagedTokens) +
      (tiling.splits > 1 ? kSplitWave + kSplitPerToken * config.tokens : 0);
  return tiling.split_steps * step + epilogue;
}

inline double time_of(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
                      int sms) {
  const GemmTiling tiling = gemm_tiling_of(problem, config, splits);
  return tiles_over(tile_count(tiling), clusters_at_once(config.cluster_size * splits, sms)) *
         tile_time(config, tiling);
}

inline int best_splits(const ScaledMmProblem& problem, const GemmConfig& config, int sms) {
  if (config.kernel != Gemm::wide || config.cluster_size > 1) return 1;
  return std::ranges::min(std::views::iota(1, kernels::sm90::kMostSplits + 1), {},
                          [&](int splits) { return time_of(problem, config, splits, sms); });
}

inline double best_time_of(const ScaledMmProblem& problem, const GemmConfig& config, int sms) {
  return time_of(problem, config, best_splits(problem, config, sms), sms);
}

inline GemmConfig skinny_gemm(Format weights) {
  return {.kernel = Gemm::skinny, .format = weights, .tokens = kernels::sm90::kSkinnyTokens};
}

// The activations get from 16 stages down to 4, and the weights what is left.
inline GemmConfig wide_gemm(Format weights, int tokens, int cluster_size) {
  GemmConfig config = {.format = weights,
                       .tokens = tokens,
                       .cluster_size = cluster_size,
                       .weight_stages = 16,
                       .token_stages = 4 * std::countr_zero(512U / tokens)};
  while (config.shared_bytes() > kernels::sm90::kMaxSharedBytes) --config.weight_stages;
  return config;
}

inline GemmConfig fp8_gemm(int cluster_size) {
  return {.kernel = Gemm::fp8,
          .tokens = kTokenTiles.back(),
          .cluster_size = cluster_size,
          .weight_stages = 4,
          .token_stages = 4};
}

inline GemmConfig best_wide_gemm(const ScaledMmProblem& problem, int sms) {
  const auto with_tokens = [&](int tokens) { return wide_gemm(problem.b.format, tokens, 1); };
  return with_tokens(std::ranges::min(kTokenTiles, {}, [&](int tokens) {
    return best_time_of(problem, with_tokens(tokens), sms);
  }));
}

// Sharing the activations saves power, so over several waves a pair wins if it adds none.
inline bool pair_pays(const ScaledMmProblem& problem, const GemmConfig& single, int sms) {
  GemmConfig pair = single;
  pair.cluster_size = 2;
  return tile_count(gemm_tiling_of(problem, single, 1)) > sms &&
         best_time_of(problem, pair, sms) <= best_time_of(problem, single, sms);
}

inline bool folding_pays(const ScaledMmProblem& problem, int sms) {
  const Quantized* const a = problem.quantized_a();
  if (a == nullptr || a->format == Format::nvfp4) return false;
  if (problem.m <= kMostTokensWithoutScratch || problem.k > kMostFoldedDepth) return false;
  // The time to read an operand and write `bytes` for each of its values.
  const auto pass = [&](const Quantized& operand, double bytes) {
    return (bytes + 1.0 / elements_per_byte(operand.format)) *
           static_cast<double>(operand.rows() * problem.k) / kBytesPerMicrosecond;
  };
  const double fast =
      kFastLaunches + pass(*a, 1) + pass(problem.b, 1) + best_time_of(problem, fp8_gemm(1), sms);
  return fast < pass(*a, 2) + best_time_of(problem, best_wide_gemm(problem, sms), sms);
}

struct GemmGrid {
  GemmTiling tiling;
  int64_t ctas;
  int pass_features = 0;  // of the skinny kernel
};

inline GemmGrid gemm_grid(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
                          int sms) {
  const GemmTiling tiling = gemm_tiling_of(problem, config, splits);
  if (config.kernel == Gemm::skinny) {
    const int passes = tiles_over(problem.n, int64_t{sms} * kernels::sm90::kSkinnyFeatures);
    const int features = 8 * tiles_over(problem.n, int64_t{8} * passes * sms);
    return {tiling, std::min(tiles_over(problem.n, features), sms), features};
  }
  const int pair = config.cluster_size;
  // No more than keep the waves as few: what the others would draw buys clock speed.
  const int waves = tiles_over(tile_count(tiling), clusters_at_once(pair, sms));
  const int64_t clusters =
      splits > 1 ? tile_count(tiling) : tiles_over(tile_count(tiling), std::max(waves, 1));
  return {tiling, clusters * pair * splits};
}

// The first pass folds as few rows as let the GEMM fold the rest before it needs them.
inline void order_folding(kernels::FoldParams& params, const ScaledMmProblem& problem,
                          const GemmConfig& config, const GemmGrid& grid) {
  const GemmTiling& tiling = grid.tiling;
  const int64_t group = std::min(tiling.group, tiling.token_tiles);
  const int64_t group_tokens = group * tiling.tile_tokens;
  const auto rows_needed_by = [&](int64_t tiles) {
    const int64_t groups = tiles_over(tiles, group * tiling.feature_tiles);
    const int64_t features =
        int64_t{tiles_over(tiles, group)} * config.cluster_size * kernels::sm90::kTileFeatures;
    return std::min(groups * group_tokens, problem.m) + std::min(features, problem.n);
  };
  const double rows_per_wave = static_cast<double>(grid.ctas * kernels::sm90::kFoldingWarps) *
                               tile_time(config, tiling) /
                               (kLateRow + kLateRowPerStep * tiling.steps);
  const int64_t clusters = grid.ctas / config.cluster_size;
  int64_t early = tiling.steps < kFewestStepsToFoldLate ? problem.m + problem.n : 0;
  for (int64_t wave = 0; wave * clusters < tile_count(tiling); ++wave) {
    early = std::max(early, rows_needed_by((wave + 1) * clusters) -
                                static_cast<int64_t>(static_cast<double>(wave) * rows_per_wave));
  }
  params.leading_tokens = static_cast<unsigned>(std::min(group_tokens, problem.m));
  params.early_rows = static_cast<unsigned>(early);
}

}  // namespace truetile::gpu::sm90
