// The tiles of Hopper's GEMM kernels, and the cost model that chooses among them.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "ops/gemm/plan.hpp"

namespace truetile::gpu::sm90 {

using kernels::sm90::Gemm;
using kernels::sm90::GemmConfig;
using kernels::sm90::GemmTiling;

// Times are in microseconds, as measured on an H100 and an H200.

// How long a step takes a tile, with each kind of weights. It is 0 where there is no such kernel.
struct WideTile {
  int tokens;
  int warpgroups;
  double repacked;
  double plain;
  double float_scaled;  // whose second accumulator leaves room for 128 tokens

  double step(Format format, bool is_repacked) const {
    if (has_float_scales(format)) return float_scaled;
    return is_repacked ? repacked : plain;
  }
};

inline constexpr auto kWideTiles = std::to_array<WideTile>({
    {16, 2, 0.33, 0, 0},
    {32, 2, 0.37, 0.55, 0.54},
    {64, 2, 0.45, 0.61, 0.64},
    {80, 2, 0.50, 0, 0},
    {96, 2, 0.55, 0, 0.75},
    {96, 3, 0.77, 0, 0},
    {128, 2, 0.63, 0.78, 0.87},
    {128, 3, 0.94, 0, 0},
    {160, 2, 0.79, 0.92, 0},
    {160, 3, 1.09, 0, 0},
    {192, 2, 0.90, 1.00, 0},
    {192, 3, 1.29, 0, 0},
    {224, 2, 1.02, 0, 0},
    {256, 2, 1.14, 1.17, 0},
});

struct Fp8Tile {
  Gemm kernel;
  int columns;
  double step = 0;
};

inline constexpr auto kFp8Tiles = std::to_array<Fp8Tile>({
    {Gemm::by_column, 32, 0.30},
    {Gemm::by_column, 64, 0.37},
    {Gemm::by_column, 128, 0.55},
    {Gemm::by_block, 64, 0.29},
    {Gemm::by_block, 128, 0.37},
    {Gemm::by_block, 256, 0.63},
});
inline constexpr Fp8Tile kFoldedTile = {Gemm::folded, 256, 0.63};

// Only the widest loads enough columns for a pair of CTAs to gain by sharing them.
inline constexpr int kPairedColumns = 256;
inline constexpr int kFewestPairedWaves = 4;

inline constexpr double kBytesPerMicrosecond = 2.9e6;
inline constexpr double kFullLoadSlowdown = 0.1;  // of a step, as the clock falls with all SMs busy
inline constexpr double kEpiloguePerColumn = 4e-3;
inline constexpr double kL2BytesPerSm = 65e3;  // in a microsecond, with all SMs reading
inline constexpr double kSplit = 0.75;         // to start a cluster, and to meet in it
inline constexpr double kSplitPerCta = 0.08;
inline constexpr double kSplitPerColumn = 0.024;                  // of those that a CTA sends away
inline constexpr std::array kSkinnyPassSizes = {16, 32, 56, 64};  // to which a pass is rounded up
inline constexpr double kSkinnyRoundPerFeature = 0.063;
inline constexpr double kSkinnySecondEight = 1.6;  // for tokens past the eighth, and an eighth more
inline constexpr double kWidening = 2;
inline constexpr double kFastLaunches = 11;  // what the fast route adds, whatever the size
inline constexpr double kLateRow = 3;        // for a warp to fold a row under the GEMM
inline constexpr double kLateRowPerStep = 0.09;

// In a CUDA graph, the counter that tiles are drawn from costs a memset of about 2 us.
inline constexpr double kLeastTimeToDraw = 200;

// Beyond it, rounding in the FP8 kernel's float32 sums could break the fast route's bound.
inline constexpr int64_t kMostFoldedDepth = 1 << 20;

inline constexpr int kColumnTilesInGroup = 8;
inline constexpr int kFewestStepsToFoldLate = 16;  // with 8, it costs 3%

inline int tiles_over(int64_t size, int64_t tile) { return static_cast<int>(ceil_div(size, tile)); }

inline GemmConfig with_most_stages(GemmConfig config) {
  config.row_stages = 12;
  while (config.ctas_per_sm() * config.shared_bytes() > kernels::sm90::kMaxSharedBytes)
    --config.row_stages;
  return config;
}

inline GemmConfig skinny_gemm(Format weights, bool repacked) {
  return {Gemm::skinny, kernel_format(weights), repacked, kernels::sm90::kSkinnyTokens};
}

inline bool gains_by_runs(Format weights, bool repacked, int tokens) {
  if (!repacked) return weights == Format::mxfp4 && tokens == 128;
  return tokens >= 64 && tokens <= (is_fp4(weights) ? 96 : 128);
}

// Activations that get stages of their own take about half of the shared memory.
inline GemmConfig wide_gemm(Format weights, bool repacked, int tokens, int warpgroups = 2,
                            bool grouped = false) {
  GemmConfig config = with_most_stages({.format = kernel_format(weights),
                                        .repacked = repacked,
                                        .columns = tokens,
                                        .warpgroups = warpgroups,
                                        .grouped = grouped});
  if (config.by_warps()) return config;
  if (warpgroups == 2 ? config.row_stages >= 4 : tokens <= 128) {
    config.by_runs = !grouped && (warpgroups == 3 || gains_by_runs(weights, repacked, tokens));
    return config;
  }
  config.column_stages = std::max((is_fp4(weights) ? 1024 : 896) / tokens, 4);
  return with_most_stages(config);
}

inline GemmConfig fp8_gemm(const Fp8Tile& tile) {
  return with_most_stages(
      {.kernel = tile.kernel,
       .format = tile.kernel == Gemm::folded ? Format::mxfp8 : Format::fp8_1x128,
       .columns = tile.columns});
}

inline GemmConfig in_pairs(GemmConfig config) {
  config.cluster_size = 2;
  return config;
}

inline double step_time(const GemmConfig& config) {
  if (config.kernel == Gemm::folded) return kFoldedTile.step;
  for (const Fp8Tile& tile : kFp8Tiles) {
    if (tile.kernel == config.kernel && tile.columns == config.columns) return tile.step;
  }
  for (const WideTile& tile : kWideTiles) {
    if (tile.tokens == config.columns && tile.warpgroups == config.warpgroups)
      return tile.step(config.format, config.repacked);
  }
  return 0;
}

inline GemmTiling gemm_tiling_of(const ScaledMmProblem& problem, const GemmConfig& config,
                                 int splits) {
  const bool by_block = config.kernel == Gemm::by_block;
  const int tile_columns = config.columns / problem.terms();
  const int steps = tiles_over(problem.k, kernels::kStepDepth);
  return {.row_tiles = tiles_over(by_block ? problem.m : problem.n,
                                  int64_t{config.cluster_size} * config.rows()),
          .column_tiles = tiles_over(by_block ? problem.n : problem.m, tile_columns),
          .tile_columns = tile_columns,
          .group = kColumnTilesInGroup,
          .steps = steps,
          .splits = splits,
          .split_steps = tiles_over(steps, splits)};
}

inline int64_t tile_count(const GemmTiling& tiling) {
  return int64_t{tiling.row_tiles} * tiling.column_tiles;
}

// A cluster of more than two lies within 16 SMs of one GPC. Of 132 SMs, 120 take them.
inline int clusters_at_once(int ctas, int sms) {
  const int in_gpcs = sms / 18 * (16 / ctas) + (sms % 18 >= 6 ? 8 / ctas : 0);
  return std::max(1, ctas <= 2 ? sms / ctas : in_gpcs);
}

inline int64_t waves_of(const GemmConfig& config, const GemmTiling& tiling, int sms) {
  return ceil_div<int64_t>(tile_count(tiling),
                           clusters_at_once(config.cluster_size * tiling.splits, sms));
}

// `load` is the share of the SMs that are busy.
inline double tile_time(const GemmConfig& config, const GemmTiling& tiling, double load = 1) {
  const int column_bytes = config.is_fp8() ? kernels::kStepDepth : kernels::kWidenedStepBytes;
  const int bytes = config.rows() * kernels::step_bytes(config.format) +
                    config.columns / config.cluster_size * column_bytes;
  const double step =
      std::max(step_time(config) * (1 + kFullLoadSlowdown * load), bytes * load / kL2BytesPerSm);
  return tiling.split_steps * step + kEpiloguePerColumn * config.columns;
}

// The time to read an operand, and to write `bytes` for each of its values.
inline double pass_time(const Quantized& operand, double bytes = 0) {
  return (bytes + 1.0 / elements_per_byte(operand.format)) *
         static_cast<double>(operand.rows() * operand.columns()) / kBytesPerMicrosecond;
}

// Of work that overlaps the reading of the weights, though never wholly.
inline double beside_reading(const ScaledMmProblem& problem, double work) {
  constexpr double kExposed = 0.2;
  const double reading = pass_time(problem.b);
  return std::max(work, reading) + kExposed * std::min(work, reading);
}

// Times leave out what every launch takes.
inline double time_of(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
                      int sms) {
  const GemmTiling tiling = gemm_tiling_of(problem, config, splits);
  const auto waves = static_cast<double>(waves_of(config, tiling, sms));
  const double load = static_cast<double>(tile_count(tiling) * config.cluster_size * splits) /
                      std::max(waves, 1.0) / sms;
  const double work = beside_reading(problem, waves * tile_time(config, tiling, load));
  if (splits == 1) return work;
  const auto tokens = static_cast<double>(std::min<int64_t>(tiling.tile_columns, problem.m));
  return work + kSplit + kSplitPerCta * splits +
         kSplitPerColumn * tokens * config.warpgroups / 2 * (splits - 1) / splits;
}

// The fastest of the configs that it has tried.
struct TimedGemm {
  GemmConfig config = {};
  int splits = 1;
  double time = std::numeric_limits<double>::infinity();

  // With each split of K that fits in one wave.
  TimedGemm& try_out(const ScaledMmProblem& problem, const GemmConfig& other, int sms) {
    const int64_t tiles = tile_count(gemm_tiling_of(problem, other, 1));
    for (int count = 1; count <= (other.splits_k() ? kernels::sm90::kMostSplits : 1); ++count) {
      if (count > 1 && tiles > clusters_at_once(count, sms)) break;
      if (const double taken = time_of(problem, other, count, sms); taken < time)
        *this = {other, count, taken};
    }
    return *this;
  }
};

inline TimedGemm best_wide_gemm(const ScaledMmProblem& problem, int sms) {
  const Quantized& b = problem.b;
  TimedGemm best;
  for (const WideTile& tile : kWideTiles) {
    if (tile.step(b.format, b.repacked) > 0)
      best.try_out(problem, {Gemm::wide, b.format, b.repacked, tile.tokens, 1, tile.warpgroups},
                   sms);
  }
  best.config = wide_gemm(b.format, b.repacked, best.config.columns, best.config.warpgroups);
  return best;
}

// For two operands with float32 scales.
inline GemmConfig best_fp8_gemm(const ScaledMmProblem& problem, int sms) {
  const bool by_block = problem.b.format != Format::fp8_1x128;
  TimedGemm best;
  for (const Fp8Tile& tile : kFp8Tiles) {
    if (by_block || tile.kernel != Gemm::by_block)
      best.try_out(problem, {.kernel = tile.kernel, .columns = tile.columns}, sms);
  }
  return fp8_gemm({best.config.kernel, best.config.columns});
}

// Sharing the columns saves power, so over several waves a pair wins if it adds none.
inline bool pair_pays(const ScaledMmProblem& problem, const GemmConfig& single, int sms) {
  const auto waves = [&](const GemmConfig& config) {
    return waves_of(config, gemm_tiling_of(problem, config, 1), sms);
  };
  return waves(single) >= kFewestPairedWaves && waves(in_pairs(single)) <= waves(single);
}

inline bool needs_widening(const ScaledMmProblem& problem) {
  return problem.quantized_a() != nullptr || problem.terms() > 1;
}

struct GemmGrid {
  GemmTiling tiling;
  int64_t ctas;
  int pass_features = 0;  // of the skinny kernel
  bool draws_tiles = false;
};

inline GemmGrid gemm_grid(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
                          int sms) {
  const GemmTiling tiling = gemm_tiling_of(problem, config, splits);
  if (config.kernel == Gemm::skinny) {
    const int passes = tiles_over(problem.n, int64_t{sms} * kernels::sm90::kSkinnyFeatures);
    const int features = 8 * tiles_over(problem.n, int64_t{8} * passes * sms);
    return {tiling, std::min(tiles_over(problem.n, features), sms), features};
  }
  if (splits > 1) return {tiling, tile_count(tiling) * splits};
  // No more than keep the waves as few: what the others would draw buys clock speed.
  const int64_t waves = std::max<int64_t>(waves_of(config, tiling, sms), 1);
  const double time = static_cast<double>(waves) * tile_time(config, tiling);
  return {.tiling = tiling,
          .ctas = ceil_div(tile_count(tiling), waves) * config.cluster_size,
          .draws_tiles = waves > 2 && time >= kLeastTimeToDraw};
}

// The wide kernel widens repacked weights faster, but needs a split of K to fill the GPU.
inline bool skinny_pays(const ScaledMmProblem& problem, int sms) {
  if (problem.m * problem.terms() > kernels::sm90::kSkinnyTokens) return false;
  if (!problem.b.repacked || problem.n == 0) return true;
  const GemmGrid grid = gemm_grid(problem, skinny_gemm(problem.b.format, true), 1, sms);
  const int features = *std::ranges::lower_bound(kSkinnyPassSizes, grid.pass_features);
  const double work = kSkinnyRoundPerFeature * features *
                      tiles_over(problem.n, grid.ctas * grid.pass_features) *
                      tiles_over(grid.tiling.steps, kernels::sm90::kSkinnyWarps);
  const double skinny = problem.m > 8 ? beside_reading(problem, work * 9 / 8) + kSkinnySecondEight
                                      : beside_reading(problem, work);
  return skinny <= best_wide_gemm(problem, sms).time + (needs_widening(problem) ? kWidening : 0);
}

inline bool folding_pays(const ScaledMmProblem& problem, int sms) {
  const Quantized* const a = problem.quantized_a();
  if (a == nullptr || kernels::info_of(a->format).scale != kernels::Element::float8_e8m0)
    return false;
  if (problem.m <= kMostTokensWithoutScratch || problem.k > kMostFoldedDepth) return false;
  const double fast = kFastLaunches + pass_time(*a, 1) + pass_time(problem.b, 1) +
                      time_of(problem, fp8_gemm(kFoldedTile), 1, sms);
  return fast < kWidening + pass_time(*a, 2) + best_wide_gemm(problem, sms).time;
}

// The first pass folds as few rows as let the GEMM fold the rest before it needs them.
inline void order_folding(kernels::FoldParams& params, const ScaledMmProblem& problem,
                          const GemmConfig& config, const GemmGrid& grid) {
  const GemmTiling& tiling = grid.tiling;
  const int64_t group = std::min(tiling.group, tiling.column_tiles);
  const int64_t group_tokens = group * tiling.tile_columns;
  const auto rows_needed_by = [&](int64_t tiles) {
    const int64_t groups = tiles_over(tiles, group * tiling.row_tiles);
    const int64_t features =
        int64_t{tiles_over(tiles, group)} * config.cluster_size * config.rows();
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
