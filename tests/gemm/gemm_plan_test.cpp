#include <gtest/gtest.h>

#include <array>

#include "ops/gemm/sm90_cost.hpp"
#include "support.hpp"

namespace truetile::gpu::sm90 {
namespace {

using std::int64_t;

constexpr dispatch::Target kHopper = {.arch = 90};

ScaledMmProblem gemm_problem_of(int64_t m, int64_t n, int64_t k) {
  const auto operand = [&](int64_t rows) {
    return Quantized{TensorView::contiguous(nullptr, DType::uint8, {rows, k})};
  };
  return {.m = m, .n = n, .k = k, .a = operand(m), .b = operand(n)};
}

GemmGrid grid_of(const ScaledMmProblem& problem) {
  if (skinny_pays(problem, kHopper.sms))
    return gemm_grid(problem, skinny_gemm(problem.b.format, problem.b.repacked), 1, kHopper.sms);
  const TimedGemm best = best_wide_gemm(problem, kHopper.sms);
  return gemm_grid(problem, best.config, best.splits, kHopper.sms);
}

TEST(GemmPlan, MoreTokensAreNeverPlannedToTakeLessTime) {
  for (const auto& [n, k] : {std::pair(4096, 4096), {28672, 4096}, {5760, 2880}, {1536, 2048}}) {
    double longest = 0;
    for (int64_t m = 17; m <= 4096; ++m) {
      ScaledMmProblem problem = gemm_problem_of(m, n, k);
      problem.b.repacked = true;
      const double time = best_wide_gemm(problem, kHopper.sms).time;
      ASSERT_GE(time, longest) << m << " x " << n << " x " << k;
      longest = time;
    }
  }
}

TEST(GemmPlan, OnlyLongGemmsDrawTheirTiles) {
  EXPECT_TRUE(grid_of(gemm_problem_of(8192, 8192, 8192)).draws_tiles);
  EXPECT_FALSE(grid_of(gemm_problem_of(1024, 4096, 4096)).draws_tiles);
  EXPECT_FALSE(grid_of(gemm_problem_of(1024, 4096, 65536)).draws_tiles);  // of one wave
}

TEST(GemmPlan, FewTokensFillTheGpu) {
  for (const int64_t n : {1024, 2880, 4096, 7168, 14336, 128256}) {
    EXPECT_GE(grid_of(gemm_problem_of(16, n, 7168)).ctas, 115) << n;
    EXPECT_GE(grid_of(gemm_problem_of(64, n, 7168)).ctas, 56) << n;
  }
}

TEST(GemmPlan, PassesCoverTheFeaturesWithNoEmptyCta) {
  for (int64_t n = 1; n < 40000; n += 37) {
    const GemmGrid grid = grid_of(gemm_problem_of(1, n, 128));
    ASSERT_LE(grid.pass_features, kernels::sm90::kSkinnyFeatures) << n;
    ASSERT_EQ(grid.pass_features % 8, 0) << n;
    ASSERT_LT((grid.ctas - 1) * grid.pass_features, n);
  }
}

kernels::FoldParams fold_of(int m, int n, int k) {
  const ScaledMmProblem problem = gemm_problem_of(m, n, k);
  kernels::FoldParams params = {.operands = {{.rows = m}, {.rows = n}}};
  const GemmConfig config = in_pairs(fp8_gemm(kFoldedTile));
  order_folding(params, problem, config, gemm_grid(problem, config, 1, kHopper.sms));
  return params;
}

TEST(GemmPlan, EachRowHasOnePlaceAndTheEarlyOnesLeadTheirOperand) {
  for (const int m : {129, 2048, 2049, 9001}) {
    for (const int n : {1, 300, 4100, 30000}) {
      const kernels::FoldParams fold = fold_of(m, n, 4096);
      ASSERT_LE(fold.early_rows, fold.rows());
      std::array<kernels::u32, 2> seen = {};
      for (kernels::u32 place = 0; place < fold.rows(); ++place) {
        const auto [side, index] = fold.row_at(place);
        ASSERT_EQ(index, seen[side]++);
        ASSERT_EQ(place < fold.early_rows, index < fold.early_rows_of(side));
      }
      EXPECT_EQ(seen[0], m);
      EXPECT_EQ(seen[1], n);
    }
  }
}

TEST(GemmPlan, OnlyRowsOfLaterWavesAreFoldedUnderTheGemm) {
  EXPECT_EQ(fold_of(2048, 2048, 8192).early_rows, 2 * 2048);
  EXPECT_EQ(fold_of(8192, 8192, 1024).early_rows, 2 * 8192);
  EXPECT_EQ(fold_of(8192, 8192, 8192).early_rows_of(0), 2048);
  EXPECT_GE(fold_of(8192, 8192, 8192).early_rows_of(1), 2048);
  EXPECT_LT(fold_of(8192, 8192, 8192).early_rows_of(1), 4096);
}

TEST(GemmPlan, SumsTooLongForTheFastRoutesBoundAreExact) {
  EXPECT_TRUE(folding_pays(gemm_problem_of(4096, 4096, 1 << 20), kHopper.sms));
  EXPECT_FALSE(folding_pays(gemm_problem_of(4096, 4096, (1 << 20) + 32), kHopper.sms));
}

std::vector<GemmCase> cases_of(const std::string& name) {
  const auto kernels = dispatch::kernels_of({"scaled_mm"}, kHopper, {});
  const auto found =
      std::ranges::find(kernels, name, [](const Kernel* each) { return each->spec().name; });
  return dynamic_cast<const GemmKernel&>(*kernels.at(found - kernels.begin())).cases();
}

TEST(GemmSelfCheck, PassesRightKernelsAndCatchesWrongOnes) {
  const auto right = [](const ScaledMmProblem& problem, const TensorView& out, int) {
    cpu::scaled_mm(problem, out);
  };
  const auto drops_the_bias = [](ScaledMmProblem problem, const TensorView& out, int) {
    problem.bias.reset();
    cpu::scaled_mm(problem, out);
  };
  const auto writes_past_a_row = [](const ScaledMmProblem& problem, const TensorView& out, int) {
    cpu::scaled_mm(problem, out);
    std::fill_n(static_cast<char*>(out.data) + problem.n * size_of(out.dtype), size_of(out.dtype),
                0);
  };
  for (const char* const name :
       {"sm90_gemm_skinny_mxfp4_m16", "sm90_gemm_wide_nvfp4_m32", "sm80_gemm_mxfp4_m16",
        "sm90_gemm_wide_mxfp8_repacked_m16", "sm90_gemm_fp8_by_column_m32"}) {
    EXPECT_EQ(check_gemm(on_host, cases_of(name), right), "");
    EXPECT_NE(check_gemm(on_host, cases_of(name), drops_the_bias), "");
    EXPECT_NE(check_gemm(on_host, cases_of(name), writes_past_a_row), "");
  }
  // It multiplies operands that it should have left to the exact route.
  EXPECT_NE(check_gemm(on_host, cases_of("sm90_gemm_fp8_m256"), right).find("M 130"),
            std::string::npos);
}

}  // namespace
}  // namespace truetile::gpu::sm90
