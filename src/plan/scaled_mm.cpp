#include "plan/scaled_mm.hpp"

#include <algorithm>
#include <ranges>

namespace truetile::plan {
namespace {

using kernels::sm90::GemmTiling;
using std::int64_t;

// The cost model, in microseconds, as measured on an H100.
constexpr double kBytesPerMicrosecond = 2.7e6;
constexpr double kWideningStep = 0.53;  // a step of the wide kernel takes at least this
constexpr double kWideStep = 0.28;
constexpr double kWideStepPerToken = 4e-3;
constexpr double kFp8Step = 0.69;
constexpr double kEpiloguePerToken = 2e-2;  // up to a staged tile
constexpr double kSplitWave = 1.5;          // to start a cluster, and then to add up its splits
constexpr double kSplitPerToken = 1.2e-2;
constexpr double kFastLaunches = 11;  // what the fast route adds, whatever the size
constexpr double kLateRow = 3;        // for a warp to fold a row under the product
constexpr double kLateRowPerStep = 0.09;

// Beyond it, rounding in the FP8 kernel's float32 sums could break the fast route's bound.
constexpr int64_t kMostFoldedDepth = 1 << 20;

constexpr int kTokenTilesInGroup = 8;
constexpr int kFewestStepsToFoldLate = 16;  // with 8, it costs 3%

int count(int64_t size, int64_t tile) { return static_cast<int>(kernels::ceil_div(size, tile)); }

GemmTiling gemm_tiling_of(const ScaledMmProblem& problem, const GemmConfig& config, int splits) {
  const int tile_tokens = config.tokens / problem.terms();
  const int steps = count(problem.k, kernels::kStepDepth);
  return {.feature_tiles =
              count(problem.n, int64_t{config.cluster_size} * kernels::sm90::kTileFeatures),
          .token_tiles = count(problem.m, tile_tokens),
          .tile_tokens = tile_tokens,
          .group = kTokenTilesInGroup,
          .steps = steps,
          .splits = splits,
          .split_steps = count(steps, splits)};
}

int64_t tile_count(const GemmTiling& tiling) {
  return int64_t{tiling.feature_tiles} * tiling.token_tiles;
}

// A cluster lies within one GPC, and those have 16 or 18 multiprocessors.
int clusters_at_once(int blocks, int multiprocessors) {
  return std::max(1, blocks <= 2 ? multiprocessors / blocks : multiprocessors / 18 * (16 / blocks));
}

double tile_time(const GemmConfig& config, const GemmTiling& tiling) {
  const double step = config.kernel == Gemm::fp8
                          ? kFp8Step
                          : std::max(kWideningStep, kWideStep + kWideStepPerToken * config.tokens);
  const double epilogue =
      kEpiloguePerToken * std::min(config.tokens, kernels::sm90::kStagedTokens) +
      (tiling.splits > 1 ? kSplitWave + kSplitPerToken * config.tokens : 0);
  return tiling.split_steps * step + epilogue;
}

double time_of(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
               int multiprocessors) {
  const GemmTiling tiling = gemm_tiling_of(problem, config, splits);
  return count(tile_count(tiling),
               clusters_at_once(config.cluster_size * splits, multiprocessors)) *
         tile_time(config, tiling);
}

double best_time_of(const ScaledMmProblem& problem, const GemmConfig& config, int multiprocessors) {
  return time_of(problem, config, best_splits(problem, config, multiprocessors), multiprocessors);
}

GemmConfig best_wide_gemm(const ScaledMmProblem& problem, int multiprocessors) {
  const auto with_tokens = [&](int tokens) { return wide_gemm(problem.b.format, tokens, 1); };
  return with_tokens(std::ranges::min(kTokenTiles, {}, [&](int tokens) {
    return best_time_of(problem, with_tokens(tokens), multiprocessors);
  }));
}

struct GemmRanker {
  const ScaledMmProblem& problem;
  const Target& target;
  const Settings& settings;
  Ranking<GemmConfig> ranking = {};

  void add(const GemmConfig& config, std::string_view reason) {
    ranking.push_back({config, reason, objection(traits_of(config), target, settings)});
  }

  // Sharing the activations saves power, so over several waves a pair wins if it adds none.
  void add_with_pair(const GemmConfig& single, std::string_view reason) {
    GemmConfig pair = single;
    pair.cluster_size = 2;
    const bool pays = tile_count(gemm_tiling_of(problem, single, 1)) > target.multiprocessors &&
                      best_time_of(problem, pair, target.multiprocessors) <=
                          best_time_of(problem, single, target.multiprocessors);
    const bool paired = pays || settings.two_cta == TwoCta::on;
    add(paired ? pair : single, reason);
    add(paired ? single : pair, "the second choice of cluster size");
  }
};

bool folding_pays(const ScaledMmProblem& problem, int multiprocessors) {
  const Quantized* const a = problem.quantized_a();
  if (a == nullptr || a->format == kernels::Format::nvfp4) return false;
  if (problem.m <= kMostTokensWithoutScratch || problem.k > kMostFoldedDepth) return false;
  // The time to read an operand and write `bytes` for each of its values.
  const auto pass = [&](const Quantized& operand, double bytes) {
    return (bytes + 1.0 / elements_per_byte(operand.format)) *
           static_cast<double>(operand.rows() * problem.k) / kBytesPerMicrosecond;
  };
  const double fast = kFastLaunches + pass(*a, 1) + pass(problem.b, 1) +
                      best_time_of(problem, fp8_gemm(1), multiprocessors);
  return fast < pass(*a, 2) + best_time_of(problem, best_wide_gemm(problem, multiprocessors),
                                           multiprocessors);
}

Ranking<GemmConfig> rank_hopper(const ScaledMmProblem& problem, const Target& target,
                                const Settings& settings) {
  GemmRanker ranker = {problem, target, settings};
  if (widened_rows(problem) <= kernels::sm90::kSkinnyTokens) {
    ranker.add(skinny_gemm(problem.b.format), "so few tokens need only one read of the weights");
    ranker.add(wide_gemm(problem.b.format, kTokenTiles.front(), 1), "the narrowest tile");
    return std::move(ranker.ranking);
  }
  constexpr std::string_view kFastest = "exact; the tile that the cost model finds fastest";
  const GemmConfig best = best_wide_gemm(problem, target.multiprocessors);
  if (best.tokens == kTokenTiles.back()) {
    ranker.add_with_pair(best, kFastest);
  } else {
    ranker.add(best, kFastest);
  }
  for (const int tokens : kTokenTiles | std::views::reverse) {
    if (tokens != best.tokens) ranker.add(wide_gemm(problem.b.format, tokens, 1), "a slower tile");
  }
  return std::move(ranker.ranking);
}

}  // namespace

int64_t widened_rows(const ScaledMmProblem& problem) { return problem.m * problem.terms(); }

Ranking<ExactGemm> rank_exact(const ScaledMmProblem& problem, const Target& target,
                              const Settings& settings) {
  Ranking<ExactGemm> ranking;
  for (const auto& [config, reason, objection] : rank_hopper(problem, target, settings)) {
    ranking.push_back({config, reason, objection});
  }
  std::string_view reason = "exact; the portable tile that the cost model finds fastest";
  for (const PortableGemmConfig& config : portable_gemms(problem, target.multiprocessors)) {
    ranking.push_back({config, reason, objection(traits_of(config), target, settings)});
    reason = "a slower portable tile";
  }
  return ranking;
}

Ranking<GemmConfig> rank_fp8(const ScaledMmProblem& problem, const Target& target,
                             const Settings& settings) {
  GemmRanker ranker = {problem, target, settings};
  if (problem.fast && folding_pays(problem, target.multiprocessors)) {
    ranker.add_with_pair(fp8_gemm(1), "fast; folding pays at this size, if the values allow it");
  }
  return std::move(ranker.ranking);
}

int best_splits(const ScaledMmProblem& problem, const GemmConfig& config, int multiprocessors) {
  if (config.kernel != Gemm::wide || config.cluster_size > 1) return 1;
  return std::ranges::min(std::views::iota(1, kernels::sm90::kMostSplits + 1), {}, [&](int splits) {
    return time_of(problem, config, splits, multiprocessors);
  });
}

GemmGrid gemm_grid(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
                   int multiprocessors) {
  const GemmTiling tiling = gemm_tiling_of(problem, config, splits);
  if (config.kernel == Gemm::skinny) {
    const int passes = count(problem.n, int64_t{multiprocessors} * kernels::sm90::kSkinnyFeatures);
    const int features = 8 * count(problem.n, int64_t{8} * passes * multiprocessors);
    return {tiling, static_cast<unsigned>(std::min(count(problem.n, features), multiprocessors)),
            features};
  }
  const int pair = config.cluster_size;
  // No more than keep the waves as few: what the others would draw buys clock speed.
  const int waves = count(tile_count(tiling), clusters_at_once(pair, multiprocessors));
  const int64_t clusters =
      splits > 1 ? tile_count(tiling) : count(tile_count(tiling), std::max(waves, 1));
  return {tiling, static_cast<unsigned>(clusters * pair * splits)};
}

FoldOrder fold_order(const ScaledMmProblem& problem, const GemmConfig& config,
                     const GemmGrid& grid) {
  const GemmTiling& tiling = grid.tiling;
  const int64_t group = std::min(tiling.group, tiling.token_tiles);
  const int64_t group_tokens = group * tiling.tile_tokens;
  const auto rows_needed_by = [&](int64_t tiles) {
    const int64_t groups = count(tiles, group * tiling.feature_tiles);
    const int64_t features =
        int64_t{count(tiles, group)} * config.cluster_size * kernels::sm90::kTileFeatures;
    return std::min(groups * group_tokens, problem.m) + std::min(features, problem.n);
  };
  const double rows_per_wave = grid.blocks * kernels::sm90::kFoldingWarps *
                               tile_time(config, tiling) /
                               (kLateRow + kLateRowPerStep * tiling.steps);
  const int64_t clusters = grid.blocks / config.cluster_size;
  int64_t early = tiling.steps < kFewestStepsToFoldLate ? problem.m + problem.n : 0;
  for (int64_t wave = 0; wave * clusters < tile_count(tiling); ++wave) {
    early = std::max(early, rows_needed_by((wave + 1) * clusters) -
                                static_cast<int64_t>(static_cast<double>(wave) * rows_per_wave));
  }
  return {static_cast<unsigned>(std::min(group_tokens, problem.m)), static_cast<unsigned>(early)};
}

}  // namespace truetile::plan
