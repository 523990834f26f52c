#include "truetile/experts.hpp"

#include <gtest/gtest.h>

#include "ops/experts/plan.hpp"
#include "support.hpp"

namespace truetile::gpu {
namespace {

TEST(Experts, PartsCoverTheirRowsWithinTheHeight) {
  for (int rows = 1; rows < 3000; rows += 7) {
    const int count = ceil_div(rows, 256);
    int next = 5;
    for (int index = 0; index < count; ++index) {
      const kernels::Range part = kernels::even_part({5, 5 + rows}, 32, index, count);
      ASSERT_EQ(part.begin, next);
      ASSERT_GT(part.size(), 0);
      ASSERT_LE(part.size(), 256);
      next = part.end;
    }
    ASSERT_EQ(next, 5 + rows);
  }
}

TEST(Experts, MultipliesEachExpertsRowsAndClearsTheRest) {
  std::vector<float> a(24, 1);
  std::vector<float> b(128, 2);
  std::fill(b.begin() + 64, b.end(), 3);
  std::vector<int> offsets = {0, 1, 2};
  std::vector<float> out(24, -1);
  grouped_mm({TensorView::contiguous(a.data(), DType::float32, {3, 8}),
              TensorView::contiguous(b.data(), DType::float32, {2, 8, 8}),
              TensorView::contiguous(offsets.data(), DType::int32, {3})},
             TensorView::contiguous(out.data(), DType::float32, {3, 8}));
  EXPECT_EQ(out[7], 16);
  EXPECT_EQ(out[8], 24);
  EXPECT_EQ(out[23], 0);
}

std::vector<GroupedCase> grouped_cases_of(const std::string& name) {
  const auto kernels = dispatch::kernels_of({"grouped_mm"}, {.arch = 90}, {});
  const auto found =
      std::ranges::find(kernels, name, [](const Kernel* each) { return each->spec().name; });
  return dynamic_cast<const GroupedKernel&>(*kernels.at(found - kernels.begin())).cases();
}

TEST(ExpertsSelfCheck, PassesRightKernelsAndCatchesWrongOnes) {
  const auto right = [](const GroupedCall& call, const TensorView& out) {
    cpu::grouped_mm(call.problem, out);
  };
  const auto gathers_nothing = [](GroupedCall call, const TensorView& out) {
    const std::vector<int> first(call.problem.groups.rows);
    if (call.problem.sources != nullptr) call.problem.sources = first.data();
    cpu::grouped_mm(call.problem, out);
  };
  for (const char* const name :
       {"sm90_gemm_wide_nvfp4_repacked_m64_grouped", "sm90_gemm_fp8_by_column_m64_grouped",
        "sm90_gemm_plain_fp16_transposed_m64_grouped", "sm80_gemm_fp8_m16_grouped"}) {
    EXPECT_EQ(check_grouped(on_host, grouped_cases_of(name), right), "");
    EXPECT_NE(check_grouped(on_host, grouped_cases_of(name), gathers_nothing), "");
  }
}

TEST(ExpertsSelfCheck, JudgesThePassesAroundTheProducts) {
  EXPECT_EQ(check_activate(on_host, cpu::activate), "");
  EXPECT_EQ(check_combine(on_host, cpu::combine), "");
  EXPECT_NE(check_activate(on_host, [](const auto&...) {}), "");
  EXPECT_NE(check_combine(on_host, [](const auto&...) {}), "");
  EXPECT_NE(check_route(on_host, [](const auto&...) {}), "");
}

}  // namespace
}  // namespace truetile::gpu
