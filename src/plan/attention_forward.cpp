#include "plan/attention_forward.hpp"

#include <algorithm>
#include <limits>

#include "base/checked.hpp"

namespace truetile::plan {
namespace {

using kernels::ceil_div;
using kernels::u32;
using std::int64_t;

// With fewer, the idle half of a head's last pair costs more than multicast gains.
constexpr int64_t kFewestQueriesForPairs = 2048;

struct ClusterChoice {
  int blocks;
  std::string_view reason;
};

ClusterChoice choose_cluster(const AttentionProblem& problem, const ForwardTile& tile,
                             int64_t mean_keys, const Settings& settings) {
  if (settings.two_cta == TwoCta::on) return {2, "two_cta is set to 'on'"};
  if (mean_keys >= tile.two_cta_from_keys && problem.shape.queries >= kFewestQueriesForPairs) {
    return {2, "the fastest tile, and sharing K and V pays at this length"};
  }
  return {1, "the fastest tile, and sharing K and V does not pay at this length"};
}

}  // namespace

Ranking<ForwardConfig> rank_forward(const AttentionProblem& problem, const Target& target,
                                    const Settings& settings) {
  if (problem.dtype == DType::float32) {
    fail<Unsupported>("q has dtype float32; on a GPU, float16 and bfloat16 are accepted");
  }
  const bool softcap = problem.softcap > 0;
  // Only the ALiBi kernels scale before taking the maximum, as a scale of 0 or less needs.
  const bool alibi = problem.slopes.data != nullptr ||
                     (!softcap && problem.scale < std::numeric_limits<float>::min());
  const auto tiles = forward_tiles(static_cast<int>(problem.shape.head_dim),
                                   static_cast<int>(problem.shape.value_dim), softcap || alibi);
  const int64_t mean_keys =
      visible_pairs(problem.band) / std::max<int64_t>(problem.shape.queries, 1);

  Ranking<ForwardConfig> ranking;
  ranking.reserve(2 * tiles.size());
  const auto add = [&](const ForwardTile& tile, int cluster_blocks, std::string_view reason) {
    ForwardConfig config = tile.config;
    config.element = element_of(problem.dtype);
    config.cluster_blocks = cluster_blocks;
    config.softcap = softcap;
    config.alibi = alibi;
    ranking.push_back({config, reason, objection(traits_of(config), target, settings)});
  };

  const ForwardTile& best = *std::find_if(tiles.rbegin(), tiles.rend(), [&](const auto& tile) {
    return tile.best_from_keys <= mean_keys;
  });
  const ClusterChoice cluster = choose_cluster(problem, best, mean_keys, settings);
  add(best, cluster.blocks, cluster.reason);
  add(best, 3 - cluster.blocks, "the fastest tile, with the second choice of cluster size");
  for (const ForwardTile& tile : tiles) {
    if (&tile == &best) continue;
    for (const int blocks : {1, 2}) add(tile, blocks, "a tile that is tuned for other lengths");
  }
  return ranking;
}

kernels::TileOrder order_tiles(const AttentionProblem& problem, const ForwardConfig& config,
                               int clusters, int64_t l2_bytes) {
  const AttentionShape& shape = problem.shape;
  const int64_t all_heads = checked_product("batch * heads", {shape.batch, shape.heads});
  const int64_t tiles_per_head = ceil_div<int64_t>(shape.queries, config.cluster_queries());
  if (all_heads > std::numeric_limits<int>::max() / tiles_per_head) {
    fail<Unsupported>("q has ", all_heads, " heads in all, of ", tiles_per_head,
                      " tiles each; a GPU call takes fewer than 2^31 tiles");
  }

  // Equal tiles need no grouping. Unequal ones level out over two waves, and better over three if
  // their keys and values still fit one of L2's two partitions.
  int64_t group_heads = 1;
  if (visible_pairs(problem.band) != shape.queries * shape.keys) {
    const int64_t kv_head_bytes =
        shape.keys * (shape.head_dim + shape.value_dim) * kernels::kElementBytes;
    const int64_t fitting = l2_bytes / 2 / kv_head_bytes * (shape.heads / shape.kv_heads);
    const auto heads_in = [&](int64_t waves) { return ceil_div(waves * clusters, tiles_per_head); };
    group_heads = std::min(all_heads, std::clamp(fitting, heads_in(2), heads_in(3)));
  }
  return {.heads = static_cast<u32>(shape.heads),
          .tiles_per_head = static_cast<u32>(tiles_per_head),
          .group_heads = static_cast<u32>(group_heads),
          .first_group_heads = static_cast<u32>((all_heads - 1) % group_heads + 1),
          .tiles = static_cast<u32>(all_heads * tiles_per_head)};
}

kernels::ScoreParams score_params(const AttentionProblem& problem, const ForwardConfig& config) {
  const float to_logit = config.softcap ? problem.softcap : problem.scale;
  return {.slopes = problem.slopes,
          .before_tanh = config.softcap ? problem.scale / problem.softcap : 0,
          .before_bias = to_logit,
          .to_log2 = (config.alibi ? 1 : to_logit) * kernels::kLog2E};
}

}  // namespace truetile::plan
