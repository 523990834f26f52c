#include "plan/attention_backward.hpp"

#include <algorithm>

namespace truetile::plan {
namespace {

using kernels::ceil_div;
using std::int64_t;

constexpr int64_t kMostFusedKeys = 1 << 20;

bool caps_or_biases(const AttentionProblem& problem) {
  return problem.softcap > 0 || problem.slopes.data != nullptr;
}

const BackwardTiles& tiles_of(const AttentionProblem& problem) {
  require_16_bits(problem);
  return backward_tiles(static_cast<int>(problem.shape.head_dim),
                        static_cast<int>(problem.shape.value_dim));
}

// Ranks one pass with each size of cluster.
struct BackwardRanker {
  const AttentionProblem& problem;
  const Target& target;
  const Settings& settings;
  Ranking<BackwardKernel> ranking = {};

  void add(const BackwardTile& tile, const kernels::Band& band, std::string_view reason) {
    if (problem.dropout) {
      const BackwardConfig config = with_dropout(tile, element_of(problem.dtype));
      ranking.push_back({config, reason,
                         caps_or_biases(problem) ? kNoDropoutWithModifiers
                                                 : objection(traits_of(config), target, settings)});
      return;
    }
    const bool pays =
        mean_width(band) >= tile.two_cta_from_width && band.queries >= kFewestRowsForPairs;
    const int blocks = settings.two_cta == TwoCta::on || pays ? 2 : 1;
    add(tile, blocks, reason);
    add(tile, 3 - blocks, "the second choice of cluster size");
  }

  void add(const BackwardTile& tile, int cluster_size, std::string_view reason) {
    const BackwardConfig config =
        variant_of(tile, element_of(problem.dtype), cluster_size, caps_or_biases(problem));
    ranking.push_back({config, reason, objection(traits_of(config), target, settings)});
  }
};

}  // namespace

Ranking<BackwardKernel> rank_key_passes(const AttentionProblem& problem, const Target& target,
                                        const Settings& settings) {
  const BackwardTiles& tiles = tiles_of(problem);
  const kernels::Band band = typical_band(problem);
  BackwardRanker ranker = {problem, target, settings};
  std::string_view why_two_passes = "dK and dV; these dims have no fused pass";
  if (tiles.fused) {
    if (problem.deterministic) {
      why_two_passes = "dK and dV; a separate pass for dQ is deterministic";
    } else if (caps_or_biases(problem) || problem.dropout) {
      why_two_passes = "dK and dV; the fused pass has neither softcap nor ALiBi, and no dropout";
    } else if (problem.shape.keys > kMostFusedKeys) {
      why_two_passes =
          "dK and dV; so many additions to the fused pass's dQ would lose its last bits";
    } else if (mean_width(band) < tiles.fused_from_keys) {
      why_two_passes = "dK and dV; at this length a separate pass for dQ is fastest";
    } else {
      ranker.add(*tiles.fused, band.transposed(),
                 "all gradients in one pass, which is fastest at this length");
    }
  }
  ranker.add(tiles.keys, band.transposed(),
             ranker.ranking.empty() ? why_two_passes : "two passes are slower at this length");
  if (const auto fused = portable_fused(problem, target);
      fused && problem.shape.keys <= kMostFusedKeys)
    rank_portable(ranker.ranking, *fused, target, settings);
  rank_portable(ranker.ranking, portable_backward(problem, true), target, settings);
  return std::move(ranker.ranking);
}

Ranking<BackwardKernel> rank_query_passes(const AttentionProblem& problem, const Target& target,
                                          const Settings& settings) {
  BackwardRanker ranker = {problem, target, settings};
  ranker.add(tiles_of(problem).queries, typical_band(problem), "dQ");
  rank_portable(ranker.ranking, portable_backward(problem, false), target, settings);
  return std::move(ranker.ranking);
}

kernels::sm90::Pass pass_of(const BackwardKernel& kernel) {
  using kernels::sm90::Pass;
  if (const auto* const tuned = std::get_if<BackwardConfig>(&kernel)) return tuned->pass;
  const auto& portable = std::get<sm80::BackwardConfig>(kernel);
  if (portable.fused) return Pass::fused;
  return portable.rows_are_keys ? Pass::dkdv : Pass::dq;
}

TileShape tile_of(const BackwardKernel& kernel) {
  const bool rows_are_keys = pass_of(kernel) != kernels::sm90::Pass::dq;
  if (const auto* const tuned = std::get_if<BackwardConfig>(&kernel))
    return {rows_are_keys, tuned->cluster_rows(), tuned->cluster_size};
  return {rows_are_keys, std::get<sm80::BackwardConfig>(kernel).shape.rows(), 1, false};
}

kernels::HeadSplit split_heads(const AttentionProblem& problem, const BackwardKernel& key_pass,
                               int multiprocessors) {
  constexpr int64_t kWaves = 2;
  const AttentionShape& shape = problem.shape;
  const int64_t group = shape.heads / shape.kv_heads;
  const int64_t tiles = shape.batch * shape.kv_heads *
                        ceil_div<int64_t>(shape.keys, tile_of(key_pass).cluster_rows /
                                                          tile_of(key_pass).cluster_size);
  const int64_t parts = tiles == 0 ? 1 : std::min(ceil_div(kWaves * multiprocessors, tiles), group);
  return {static_cast<kernels::u32>(group), static_cast<kernels::u32>(parts)};
}

}  // namespace truetile::plan
