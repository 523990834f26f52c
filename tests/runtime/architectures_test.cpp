#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/minifloats.hpp"
#include "dispatch/kernel.hpp"

namespace truetile::dispatch {
namespace {

int ptx_arch(int arch, CompilerVersion compiler, bool stands_in = false) {
  return choose_ptx_arch(arch, architectures_of(compiler), stands_in);
}

TEST(Families, CublasLtIsOfferedOnlyTheDocumentedArchitectures) {
  for (const int arch : {90, 100, 101, 103, 110, 120, 121}) {
    EXPECT_EQ(objection({kCublasLt}, {arch}, {}).empty(), arch == 100 || arch == 103 || arch == 120)
        << arch;
  }
}

TEST(Ptx, ServesWhereTheCompilerOrWeDoNotKnowTheGpu) {
  EXPECT_EQ(ptx_arch(103, {12, 9}), 0);
  EXPECT_EQ(ptx_arch(103, {12, 8}), 100);
  EXPECT_EQ(choose_ptx_arch(103, std::array{90, 100, 101, 120}), 100);
  EXPECT_EQ(choose_ptx_arch(101, std::array{90, 100, 101, 120}), 0);
  EXPECT_EQ(ptx_arch(120, {12, 6}), 90);
  EXPECT_EQ(ptx_arch(130, {13, 0}), 121);
  EXPECT_EQ(choose_ptx_arch(130, std::array{90, 120, 130, 140}), 130);
  EXPECT_EQ(ptx_arch(86, {13, 0}, true), 86);
  EXPECT_EQ(ptx_arch(75, {13, 0}), 0);
}

TEST(Ptx, NeverCarriesHoppersKernels) {
  const Target stand_in = {.arch = 90, .ptx_arch = 90};
  EXPECT_NE(objection({kSm90}, stand_in, {}), "");
  EXPECT_EQ(all_kernels(stand_in, {}).size(), all_kernels({121}).size());
}

// By the definition of the format.
float float16_value(unsigned bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const auto mantissa = static_cast<float>(bits & 1023);
  float magnitude =
      std::ldexp(exponent == 0 ? mantissa : 1024 + mantissa, std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = mantissa == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

TEST(BeforeSm89, EveryPairOfE4m3CodesWidensExactly) {
  for (unsigned codes = 0; codes < 1 << 16; ++codes) {
    const unsigned pair = kernels::e4m3x2_over_256((codes & 0xff) << 8 | (codes & 0xff00) << 16);
    for (const int half : {0, 1}) {
      const float found = 256 * float16_value(pair >> 16 * half & 0xffff);
      const float expected = decode(kernels::kE4M3, codes >> 8 * half & 0xff);
      ASSERT_TRUE(std::isnan(expected)
                      ? std::isnan(found)
                      : found == expected && std::signbit(found) == std::signbit(expected))
          << codes;
    }
  }
}

// Encoding never falls as its argument rises, so the floats around each tie decide all others.
TEST(BeforeSm89, Fp8RoundsToNearestEvenAndSaturates) {
  for (const auto& [type, largest] :
       {std::pair(kernels::kE4M3, 0x7e), std::pair(kernels::kE5M2, 0x7b)}) {
    for (const int sign : {0, 0x80}) {
      for (int code = sign; code < sign + largest; ++code) {
        const float low = decode(type, code);
        const float high = decode(type, code + 1);
        const float tie = (low + high) / 2;
        ASSERT_EQ(encode(type, low), code);
        ASSERT_EQ(encode(type, std::nextafter(tie, low)), code);
        ASSERT_EQ(encode(type, tie), code + code % 2);
        ASSERT_EQ(encode(type, std::nextafter(tie, high)), code + 1);
      }
      EXPECT_EQ(encode(type, sign == 0 ? INFINITY : -INFINITY), sign + largest);
      EXPECT_EQ(encode(type, sign == 0 ? NAN : -NAN), 0x7f);
    }
  }
}

}  // namespace
}  // namespace truetile::dispatch
