#include "plan/attention_forward.hpp"

#include <algorithm>
#include <limits>

#include "plan/attention_tiling.hpp"

namespace truetile::plan {
namespace {

struct ClusterChoice {
  int blocks;
  std::string_view reason;
};

ClusterChoice choose_cluster(const kernels::Band& band, const ForwardTile& tile,
                             const Settings& settings) {
  if (settings.two_cta == TwoCta::on) return {2, "two_cta is set to 'on'"};
  if (mean_width(band) >= tile.two_cta_from_keys && band.queries >= kFewestRowsForPairs) {
    return {2, "the fastest tile, and sharing K and V pays at this length"};
  }
  return {1, "the fastest tile, and sharing K and V does not pay at this length"};
}

}  // namespace

Ranking<ForwardKernel> rank_forward(const AttentionProblem& problem, const Target& target,
                                    const Settings& settings) {
  require_16_bits(problem);
  const bool softcap = problem.softcap > 0;
  // Only the ALiBi kernels scale before taking the maximum, as a scale of 0 or less needs.
  const bool alibi = problem.slopes.data != nullptr ||
                     (!softcap && problem.scale < std::numeric_limits<float>::min());
  const auto tiles = forward_tiles(static_cast<int>(problem.shape.head_dim),
                                   static_cast<int>(problem.shape.value_dim), softcap || alibi);
  const kernels::Band band = typical_band(problem);

  Ranking<ForwardKernel> ranking;
  if (problem.dropout) {
    const ForwardConfig config = with_dropout(tiles.front(), element_of(problem.dtype));
    ranking.push_back({config, "the tile that has dropout",
                       softcap || alibi ? kNoDropoutWithModifiers
                                        : objection(traits_of(config), target, settings)});
    rank_portable(ranking, portable_forward(problem), target, settings);
    return ranking;
  }
  ranking.reserve(2 * tiles.size() + 1);
  const auto add = [&](const ForwardTile& tile, int cluster_size, std::string_view reason) {
    ForwardConfig config = tile.config;
    config.element = element_of(problem.dtype);
    config.cluster_size = cluster_size;
    config.softcap = softcap;
    config.alibi = alibi;
    ranking.push_back({config, reason, objection(traits_of(config), target, settings)});
  };

  const ForwardTile& best = *std::find_if(tiles.rbegin(), tiles.rend(), [&](const auto& tile) {
    return tile.best_from_keys <= mean_width(band);
  });
  const ClusterChoice cluster = choose_cluster(band, best, settings);
  add(best, cluster.blocks, cluster.reason);
  add(best, 3 - cluster.blocks, "the fastest tile, with the second choice of cluster size");
  for (const ForwardTile& tile : tiles) {
    if (&tile == &best) continue;
    for (const int blocks : {1, 2}) add(tile, blocks, "a tile that is tuned for other lengths");
  }
  rank_portable(ranking, portable_forward(problem), target, settings);
  return ranking;
}

}  // namespace truetile::plan
