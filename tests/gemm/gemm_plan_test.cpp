#include <gtest/gtest.h>

#include <array>

#include "cuda/gemm_trial.hpp"
#include "ops/gemm/problem.hpp"
#include "plan/scaled_mm.hpp"
#include "support.hpp"

namespace truetile {
namespace {

using std::int64_t;

constexpr auto kFp4 = kernels::Format::mxfp4;
constexpr plan::Target kHopper = {.arch = 90};

ScaledMmProblem gemm_problem_of(int64_t m, int64_t n, int64_t k) {
  const auto operand = [&](int64_t rows) {
    return Quantized{TensorView::contiguous(nullptr, DType::uint8, {rows, k})};
  };
  return {.m = m, .n = n, .k = k, .a = operand(m), .b = operand(n)};
}

plan::GemmGrid grid_of(const ScaledMmProblem& problem) {
  const auto config =
      std::get<plan::GemmConfig>(plan::rank_exact(problem, kHopper, {}).front().config);
  const int splits = plan::best_splits(problem, config, kHopper.multiprocessors);
  return plan::gemm_grid(problem, config, splits, kHopper.multiprocessors);
}

TEST(GemmPlan, FewTokensFillTheGpu) {
  for (const int64_t n : {1024, 2880, 4096, 7168, 14336, 128256}) {
    EXPECT_GE(grid_of(gemm_problem_of(16, n, 7168)).blocks, 115) << n;
    EXPECT_GE(grid_of(gemm_problem_of(64, n, 7168)).blocks, 56) << n;
  }
}

TEST(GemmPlan, PassesCoverTheFeaturesWithNoEmptyBlock) {
  for (int64_t n = 1; n < 40000; n += 37) {
    const plan::GemmGrid grid = grid_of(gemm_problem_of(1, n, 128));
    ASSERT_LE(grid.pass_features, kernels::sm90::kSkinnyFeatures) << n;
    ASSERT_EQ(grid.pass_features % 8, 0) << n;
    ASSERT_LT((grid.blocks - 1) * grid.pass_features, n);
  }
}

kernels::FoldParams fold_of(int m, int n, int k) {
  const ScaledMmProblem problem = gemm_problem_of(m, n, k);
  const plan::GemmConfig config = plan::fp8_gemm(2);
  const plan::FoldOrder order = plan::fold_order(
      problem, config, plan::gemm_grid(problem, config, 1, kHopper.multiprocessors));
  return {.operands = {{.rows = m}, {.rows = n}},
          .leading_tokens = order.leading_tokens,
          .early_rows = order.early_rows};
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

TEST(GemmPlan, OnlyRowsOfLaterWavesAreFoldedUnderTheProduct) {
  EXPECT_EQ(fold_of(2048, 2048, 8192).early_rows, 2 * 2048);
  EXPECT_EQ(fold_of(8192, 8192, 1024).early_rows, 2 * 8192);
  EXPECT_EQ(fold_of(8192, 8192, 8192).early_rows_of(0), 2048);
  EXPECT_GE(fold_of(8192, 8192, 8192).early_rows_of(1), 2048);
  EXPECT_LT(fold_of(8192, 8192, 8192).early_rows_of(1), 4096);
}

TEST(GemmPlan, SumsTooLongForTheFastRoutesBoundAreExact) {
  const auto folds = [](int64_t k) {
    ScaledMmProblem problem = gemm_problem_of(4096, 4096, k);
    problem.fast = true;
    return !plan::rank_fp8(problem, kHopper, {}).empty();
  };
  EXPECT_TRUE(folds(1 << 20));
  EXPECT_FALSE(folds((1 << 20) + 32));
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
  const auto check = [&](const auto& config) {
    EXPECT_EQ(cuda::try_gemm(on_host, config, right), "");
    EXPECT_NE(cuda::try_gemm(on_host, config, drops_the_bias), "");
    EXPECT_NE(cuda::try_gemm(on_host, config, writes_past_a_row), "");
  };
  check(plan::skinny_gemm(kFp4));
  check(plan::wide_gemm(kFp4, 32, 1));
  check(plan::PortableGemmConfig{kFp4, 16});
  check(plan::CublasLtGemm{kernels::Format::nvfp4, kernels::Format::nvfp4, true});
  // It multiplies operands that it should have left to the exact route.
  EXPECT_NE(cuda::try_gemm(on_host, plan::fp8_gemm(1), right).find("M 130"), std::string::npos);
}

}  // namespace
}  // namespace truetile
