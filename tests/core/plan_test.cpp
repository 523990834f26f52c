#include <gtest/gtest.h>

#include <set>
#include <tuple>

#include "ops/attention_arguments.hpp"
#include "plan/attention_forward.hpp"

namespace truetile::plan {
namespace {

AttentionProblem problem_of(const AttentionShape& shape, const AttentionOptions& options = {}) {
  return ops::validate(shape, DType::bfloat16, options);
}

TEST(Band, CountsPairsLikeEnumeration) {
  for (int code = 0; code < 7 * 7 * 9 * 9; ++code) {
    const int queries = code % 7;
    const int keys = code / 7 % 7;
    const Window window = {code / 49 % 9 - 1, code / 441 - 1};
    std::int64_t pairs = 0;
    for (int query = 0; query < queries; ++query) {
      for (int key = 0; key < keys; ++key) {
        const int ahead = key - (query + keys - queries);
        if ((window.left < 0 || -ahead <= window.left) &&
            (window.right < 0 || ahead <= window.right)) {
          ++pairs;
        }
      }
    }
    ASSERT_EQ(visible_pairs(make_band({.queries = queries, .keys = keys}, false, window)), pairs);
  }
}

TEST(TileOrder, VisitsEveryTileOnceAndEndsOnAShortOne) {
  for (const std::int64_t heads : {1, 7, 100, 333}) {
    const AttentionProblem problem =
        problem_of({3, 1000, 1000, heads, 1, 128, 128}, {.causal = true});
    const ForwardConfig config = rank_forward(problem, {90}, {}).front().config;
    const kernels::TileOrder order = order_tiles(problem, config, 132, 50 << 20);
    std::set<std::tuple<int, int, int>> visited;
    for (unsigned index = 0; index < order.tiles; ++index) {
      const auto [batch, head, from_end] = order.at(index);
      ASSERT_TRUE(batch < 3 && head < heads && from_end < 8);
      visited.emplace(batch, head, from_end);
    }
    EXPECT_EQ(visited.size(), 3 * heads * 8);
    EXPECT_EQ(order.at(order.tiles - 1).from_end, 7);
  }
}

TEST(Catalogue, HoldsEveryCandidateForEveryDim) {
  std::set<std::string> names;
  for (const KernelSpec& spec : all_kernels(90)) EXPECT_TRUE(names.insert(spec.name).second);
  for (int dim = 8; dim <= 256; dim += 8) {
    for (int value_dim = 8; value_dim <= 256; value_dim += 8) {
      const AttentionProblem problem =
          problem_of({1, 4096, 4096, 8, 8, dim, value_dim}, {.softcap = dim % 16});
      for (const auto& [config, reason, objection] : rank_forward(problem, {90}, {})) {
        ASSERT_TRUE(config.head_dim >= dim && config.value_dim >= value_dim);
        ASSERT_TRUE(names.contains(spec_of(config).name));
      }
    }
  }
}

TEST(Planner, NeverOffersAClusterWhenTheyAreOff) {
  const AttentionProblem problem = problem_of({1, 16384, 16384, 8, 8, 256, 256});
  for (const auto& candidate : rank_forward(problem, {90}, {.two_cta = TwoCta::off})) {
    EXPECT_EQ(candidate.objection.empty(), candidate.config.cluster_blocks == 1);
  }
}

TEST(Rules, ApplyToTheirVariantArchitectureAndCompilersAlone) {
  const std::array rules = {Rule{kSm90, true, 90, {12, 4}, {12, 9}, "slow"}};
  const auto verdict = [&](bool two_cta, std::optional<CompilerVersion> compiler) {
    return objection({kSm90, two_cta}, {90, compiler}, {.two_cta = TwoCta::on}, rules);
  };
  EXPECT_EQ(verdict(true, {{12, 4}}), "slow");
  EXPECT_EQ(verdict(true, {{12, 9}}), "slow");
  EXPECT_EQ(verdict(true, {{12, 3}}), "");
  EXPECT_EQ(verdict(true, {{13, 0}}), "");
  EXPECT_EQ(verdict(true, std::nullopt), "");
  EXPECT_EQ(verdict(false, {{12, 6}}), "");
}

TEST(Rules, EachRuleOfTheTableTakesEffect) {
  for (const Rule& rule : rule_table()) {
    EXPECT_EQ(objection({rule.family, true}, {rule.arch, rule.last}, {}), rule.reason);
    EXPECT_EQ(objection({rule.family, true}, {rule.arch, {{13, 0}}}, {}), "");
  }
}

}  // namespace
}  // namespace truetile::plan
