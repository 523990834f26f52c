#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "base/floats.hpp"
#include "cpu/block_kernels.hpp"

namespace truetile::cpu {
namespace {

TEST(Floats, Float16HasItsDefinedValues) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const int significand = (bits & 0x3ff) + (exponent > 0 ? 0x400 : 0);
    ASSERT_EQ(from_float16(bits | 0x8000), -std::ldexp(significand, std::max(exponent, 1) - 25));
  }
  EXPECT_EQ(from_float16(0x7c00), INFINITY);
  EXPECT_EQ(to_float16(65519.F), 0x7bff);
  EXPECT_EQ(to_float16(65520.F), 0x7c00);
  EXPECT_EQ(to_float16(-1e30F), 0xfc00);
}

template <auto kWiden, auto kNarrow>
void expect_nearest_even(int largest_finite) {
  for (int bits = 0; bits < largest_finite; ++bits) {
    const float tie = kWiden(bits) + (kWiden(bits + 1) - kWiden(bits)) / 2;
    ASSERT_EQ(kNarrow(std::nextafter(tie, 0.F)), bits);
    ASSERT_EQ(kNarrow(tie), bits + bits % 2);
    ASSERT_EQ(kNarrow(-std::nextafter(tie, INFINITY)), 0x8000 + bits + 1);
  }
  EXPECT_TRUE(std::isnan(kWiden(kNarrow(NAN))));
}

TEST(Floats, RoundToNearestEven) {
  expect_nearest_even<from_float16, to_float16>(0x7bff);
  expect_nearest_even<from_bfloat16, to_bfloat16>(0x7f7f);
}

std::vector<float> ramp(int rows, float first, float step) {
  std::vector<float> panel(static_cast<std::size_t>(rows) * kPanelWidth);
  for (std::size_t index = 0; index < panel.size(); ++index) {
    panel[index] = first + step * static_cast<float>(index);
  }
  return panel;
}

// Only the fastest instruction set serves calls, so the others are checked here.
class EachInstructionSet : public testing::TestWithParam<BlockKernels> {};

TEST_P(EachInstructionSet, Multiplies) {
  const std::vector<float> a = ramp(1, -9, 1);  // read as 8 x 3
  const std::vector<float> b = ramp(3, -50, 1);
  const std::vector<float> keep = ramp(1, 0, 1);
  std::vector<float> result = ramp(8, 2, 0);
  GetParam().gemm(result.data(), 8, kPanelWidth, {a.data(), 3, 1}, b.data(), 3, keep.data());
  for (int index = 0; index < 8 * kPanelWidth; ++index) {
    const int row = index / kPanelWidth;
    const int column = index % kPanelWidth;
    float expected = 2 * keep[column];
    for (int k = 0; k < 3; ++k) expected += a[row * 3 + k] * b[k * kPanelWidth + column];
    ASSERT_EQ(result[index], expected);
  }
}

TEST_P(EachInstructionSet, CapsScoresToFloatPrecision) {
  const std::vector<float> scores = ramp(64, -20, 0.01F);
  std::vector<float> capped = scores;
  GetParam().scale_scores(capped.data(), 64, kPanelWidth, 1, 2);
  for (std::size_t index = 0; index < scores.size(); ++index) {
    const double expected = 2 * std::tanh(scores[index] / 2.0);
    ASSERT_NEAR(capped[index], expected, 3e-7 * std::abs(expected));
  }
}

TEST_P(EachInstructionSet, ExponentiatesToFloatPrecision) {
  const std::vector<float> scores = ramp(64, 0, -0.016F);
  std::vector<float> weights = scores;
  std::vector<float> max = ramp(1, 0, 0);
  std::vector<float> sum = max;
  std::vector<float> correction = max;
  GetParam().softmax(weights.data(), 64, kPanelWidth, {max.data(), sum.data(), correction.data()});
  for (std::size_t index = 0; index < scores.size(); ++index) {
    const double expected = std::exp(static_cast<double>(scores[index]));
    ASSERT_NEAR(weights[index], expected, 2e-7 * expected);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, EachInstructionSet,
                         testing::ValuesIn(available_kernels().begin(), available_kernels().end()),
                         [](const auto& test) { return test.param.instruction_set; });

}  // namespace
}  // namespace truetile::cpu
