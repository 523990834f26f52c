#include <gtest/gtest.h>

#include "ops/mla/api.hpp"
#include "ops/mla/plan.hpp"

namespace truetile::gpu {
namespace {

using std::int64_t;

constexpr int kSms = 132;

struct Call {
  int64_t requests = 8;
  int64_t queries = 1;
  int64_t heads = 128;
  int64_t page_size = 64;
  int64_t table_width = 64;
  DType cache = DType::bfloat16;
  int num_splits = 0;
  TwoCta two_cta = TwoCta::automatic;
};

MlaProblem mla_problem_of(const Call& call) {
  alignas(16) static char unread[16];
  const auto tensor = [](DType dtype, std::initializer_list<int64_t> shape) {
    return TensorView::contiguous(unread, dtype, shape);
  };
  const MlaInputs inputs = {tensor(DType::bfloat16, {call.requests, call.queries, call.heads, 512}),
                            tensor(DType::bfloat16, {call.requests, call.queries, call.heads, 64}),
                            tensor(call.cache, {100, call.page_size, 576}),
                            tensor(DType::int32, {call.requests, call.table_width}),
                            tensor(DType::int32, {call.requests})};
  MlaProblem problem = ops::MlaDecode{inputs, {.scale = 0.1}}.validate();
  problem.num_splits = call.num_splits;
  return problem;
}

const MlaKernel& choice_for(const Call& call) {
  Plan plan;
  const Settings settings = {.two_cta = call.two_cta};
  Launches launches(plan, {90}, settings, nullptr);
  return launches.choose(launches.rank<MlaKernel>(mla_problem_of(call), sm90::rank_mla));
}

std::string kernel_for(const Call& call) {
  return choice_for(call).spec().name.substr(std::string_view("sm90_mla_decode_").size());
}

PagedDivision division_of(const Call& call) {
  return choice_for(call).divide(mla_problem_of(call), kSms);
}

TEST(MlaRanking, FollowsTheRowsOfARequest) {
  EXPECT_EQ(kernel_for({.heads = 16}), "bf16_few");
  EXPECT_EQ(kernel_for({.heads = 64}), "bf16_few");
  EXPECT_EQ(kernel_for({.heads = 65}), "bf16_many_2cta");
  EXPECT_EQ(kernel_for({.heads = 128}), "bf16_many_2cta");
  EXPECT_EQ(kernel_for({.queries = 2, .heads = 64}), "bf16_many_2cta");
  EXPECT_EQ(kernel_for({.heads = 192}), "bf16_many");
}

TEST(MlaRanking, ObeysTwoCtaWhereThereAreTilesToPair) {
  EXPECT_EQ(kernel_for({.heads = 128, .two_cta = TwoCta::off}), "bf16_many");
  EXPECT_EQ(kernel_for({.heads = 192, .two_cta = TwoCta::on}), "bf16_many_2cta");
  EXPECT_EQ(kernel_for({.heads = 64, .two_cta = TwoCta::on}), "bf16_few");
}

TEST(MlaRanking, PairsNoTilesOnSmallPagesOrAnE4m3Cache) {
  for (const TwoCta two_cta : {TwoCta::automatic, TwoCta::on, TwoCta::off}) {
    EXPECT_EQ(kernel_for({.page_size = 1, .two_cta = two_cta}), "bf16_many");
    for (const int64_t heads : {16, 64, 128, 192}) {
      EXPECT_EQ(kernel_for({.heads = heads, .cache = DType::float8_e4m3fn, .two_cta = two_cta}),
                "bf16_e4m3");
    }
  }
}

TEST(MlaDivision, GivesATeamAWorkerForEachTileOfARequest) {
  const auto teams_and_size = [](const Call& call) {
    const PagedDivision division = division_of(call);
    EXPECT_EQ(division.workers, division.teams * division.team_size);
    return std::pair(division.teams, division.team_size);
  };
  EXPECT_EQ(teams_and_size({.heads = 16}), std::pair(132, 1));
  EXPECT_EQ(teams_and_size({.heads = 128}), std::pair(66, 1));  // a worker is a cluster
  EXPECT_EQ(teams_and_size({.heads = 128, .two_cta = TwoCta::off}), std::pair(66, 2));
  EXPECT_EQ(teams_and_size({.heads = 192}), std::pair(44, 3));
  EXPECT_EQ(teams_and_size({.queries = 5, .heads = 64}), std::pair(26, 5));
}

TEST(MlaDivision, TakesTheDynamicSchedulerWhereStreamKDoesNotSuit) {
  EXPECT_GT(division_of({.requests = 256}).teams, 0);
  EXPECT_EQ(division_of({.requests = 257}).teams, 0);
  EXPECT_EQ(division_of({.num_splits = 4}).teams, 0);
  EXPECT_EQ(division_of({.queries = 15, .heads = 64}).teams, 0);  // 12 workers would idle
  EXPECT_EQ(division_of({.requests = 256, .table_width = 1 << 22}).teams, 0);  // too many blocks
}

TEST(MlaDivision, ShortRequestsNeedNoMerge) {
  EXPECT_EQ(division_of({.requests = 7, .table_width = 4}).merged_rows, 0);
}

TEST(MlaDivision, ScratchIsIndependentOfTheWidthOfTheTable) {
  for (Call call : {Call{.requests = 1, .heads = 16}, Call{.requests = 256}, Call{.requests = 257},
                    Call{.heads = 192}, Call{.num_splits = 4}}) {
    const PagedDivision usual = division_of(call);
    EXPECT_GT(usual.merged_rows, 0);
    EXPECT_GE(usual.partial_rows, 2 * usual.merged_rows);
    for (const int64_t width : {8, 1 << 14}) {
      call.table_width = width;
      EXPECT_EQ(division_of(call).partial_rows, usual.partial_rows) << width;
      EXPECT_EQ(division_of(call).merged_rows, usual.merged_rows) << width;
    }
  }
}

TEST(MlaDivision, OneSplitNeedsNoScratchRows) {
  const PagedDivision division = division_of({.num_splits = 1});
  EXPECT_EQ(division.partial_rows, 0);
  EXPECT_EQ(division.merged_rows, 0);
}

}  // namespace
}  // namespace truetile::gpu
