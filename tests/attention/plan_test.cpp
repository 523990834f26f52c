#include "ops/attention/plan.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "ops/attention/api.hpp"

namespace truetile::gpu {
namespace {

using namespace dispatch;

const Settings default_settings;

template <class Interface>
std::vector<const Interface*> candidates_of(const AttentionProblem& problem, const Target& target,
                                            auto... families) {
  Ranking<Interface> ranking = {target, default_settings};
  (families(ranking, problem), ...);
  std::vector<const Interface*> kernels(ranking.candidates.size());
  for (std::size_t place = 0; place < kernels.size(); ++place) kernels[place] = &ranking[place];
  return kernels;
}

bool may_fuse(const AttentionProblem& problem, const Target& target, auto... families) {
  return std::ranges::any_of(candidates_of<BackwardKernel>(problem, target, families...),
                             [](const auto* kernel) { return kernel->role.gives.dq; });
}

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

TEST(Band, TransposesToTheSamePairs) {
  for (const Window window : {Window{}, Window{2, 0}, Window{0, 9}, Window{-1, 1}}) {
    const kernels::Band band = make_band({.queries = 9, .keys = 6}, false, window);
    const auto sees = [](const kernels::Band& rows, int row, int column) {
      return rows.keys_of(row).begin <= column && column < rows.keys_of(row).end;
    };
    for (int pair = 0; pair < 9 * 6; ++pair) {
      ASSERT_EQ(sees(band, pair / 6, pair % 6), sees(band.transposed(), pair % 6, pair / 6));
    }
  }
}

TEST(HeadSplit, GivesEachQueryHeadToOnePartOfItsGroup) {
  const kernels::HeadSplit split = {71, 5};
  int next = 0;
  for (unsigned part = 0; part < 2 * split.parts; ++part) {
    const kernels::Range heads = split.query_heads(part);
    ASSERT_TRUE(heads.begin == next && !heads.empty());
    ASSERT_TRUE(heads.begin / 71 == split.kv_head(part) &&
                (heads.end - 1) / 71 == split.kv_head(part));
    next = heads.end;
  }
  EXPECT_EQ(next, 142);
}

TEST(Planner, NeverFusesADeterministicBackward) {
  const auto fuses = [](bool deterministic) {
    const AttentionProblem problem =
        problem_of({1, 16384, 16384, 8, 8, 128, 128}, {.deterministic = deterministic});
    return may_fuse(problem, {90}, sm90::rank_dkdv, sm80::rank_dkdv);
  };
  EXPECT_TRUE(fuses(false));
  EXPECT_FALSE(fuses(true));
}

TEST(Planner, FusesThePortableBackwardWhereTheTargetHasWhatItTakes) {
  const auto fuses = [](Target target, std::int64_t dim) {
    return may_fuse(problem_of({1, 4096, 4096, 8, 8, dim, dim}), target, sm80::rank_dkdv);
  };
  EXPECT_FALSE(fuses({89}, 64));
  EXPECT_FALSE(fuses({.arch = 100, .ptx_arch = 80}, 64));
  EXPECT_FALSE(fuses({.arch = 100, .ptx_arch = 100}, 256));
  EXPECT_TRUE(fuses({120}, 128));
  EXPECT_FALSE(fuses({120}, 256));
  EXPECT_TRUE(fuses({103}, 256));
}

TEST(Catalogue, FitsTheSharedMemoryOfEachArchitecture) {
  for (const auto& [arch, kib] : {std::pair{80, 163},
                                  {86, 99},
                                  {89, 99},
                                  {90, 227},
                                  {100, 227},
                                  {103, 227},
                                  {120, 99},
                                  {130, 99}}) {
    for (const Kernel* kernel : all_kernels({arch}))
      EXPECT_LE(kernel->spec().shared_bytes, kib * 1024) << kernel->spec().name << " on " << arch;
  }
}

TEST(TileOrder, VisitsEveryTileOnceAndEndsOnAShortOne) {
  for (const std::int64_t heads : {1, 7, 100, 333}) {
    const AttentionProblem problem =
        problem_of({3, 1000, 1000, heads, 1, 128, 128}, {.causal = true});
    Plan plan;
    Launches launches(plan, {90}, default_settings, nullptr);
    const kernels::TileOrder order =
        schedule(problem, {false, 128}, heads, launches).schedule.order;
    std::set<std::tuple<int, int, int>> visited;
    for (unsigned index = 0; index < order.tiles; ++index) {
      const auto [batch, head, rank] = order.at(index);
      ASSERT_TRUE(batch < 3 && head < heads && rank < 8);
      visited.emplace(batch, head, rank);
    }
    EXPECT_EQ(visited.size(), 3 * heads * 8);
    EXPECT_EQ(order.at(order.tiles - 1).rank, 7);
  }
}

TEST(Catalogue, HoldsEveryCandidateForEveryDim) {
  const std::vector<const Kernel*> listed = all_kernels({90});
  std::set<std::string> names;
  for (const Kernel* kernel : listed) EXPECT_TRUE(names.insert(kernel->spec().name).second);
  for (int dim = 8; dim <= 512; dim += 8) {
    for (int value_dim = 8; value_dim <= 512; value_dim += 8) {
      const AttentionProblem problem =
          problem_of({1, 4096, 4096, 8, 8, dim, value_dim}, {.softcap = dim % 16});
      const auto serves = [&](const auto* kernel) {
        return kernel->variant.head_dim >= dim && kernel->variant.value_dim >= value_dim &&
               std::ranges::count(listed, kernel) == 1;
      };
      ASSERT_TRUE(std::ranges::all_of(
          candidates_of<ForwardKernel>(problem, {90}, sm90::rank_forward, sm80::rank_forward),
          serves));
      ASSERT_TRUE(std::ranges::all_of(
          candidates_of<BackwardKernel>(problem, {90}, sm90::rank_dkdv, sm90::rank_dq,
                                        sm80::rank_dkdv, sm80::rank_dq),
          serves));
    }
  }
}

TEST(Planner, NeverOffersAClusterWhenTheyAreOff) {
  const Target hopper = {90};
  const Settings settings = {.two_cta = TwoCta::off};
  Ranking<ForwardKernel> ranking = {hopper, settings};
  sm90::rank_forward(ranking, problem_of({1, 16384, 16384, 8, 8, 256, 256}));
  for (const Candidate& candidate : ranking.candidates)
    EXPECT_EQ(candidate.objection.empty(), !candidate.kernel->traits.two_cta);
}

TEST(Rules, ApplyToTheirVariantArchitectureAndCompilersAlone) {
  const std::array rules = {Rule{&kSm90, true, 90, {12, 4}, {12, 9}, "slow"}};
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
  for (const Rule& rule : kRules) {
    const Family& family = rule.family != nullptr ? *rule.family : kPortable;
    const int arch = rule.arch == kEveryArch ? std::max(family.archs[0], 86) : rule.arch;
    EXPECT_EQ(objection({family, true}, {arch, rule.last}, {}), rule.reason);
    EXPECT_EQ(objection({family, true}, {arch, {{13, 0}}}, {}), "");
  }
}

}  // namespace
}  // namespace truetile::gpu
