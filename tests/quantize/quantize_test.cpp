#include <gtest/gtest.h>

#include <array>

#include "base/minifloats.hpp"
#include "ops/quantize/problem.hpp"
#include "support.hpp"

namespace truetile {
namespace {

using kernels::kE2M1;
using kernels::kE4M3;
using kernels::kE5M2;
using kernels::Minifloat;

TEST(Minifloats, DecodeToTheirDefiningValues) {
  constexpr std::array kFp4 = {0.F, 0.5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F};
  for (unsigned code = 0; code < kFp4.size(); ++code) {
    EXPECT_EQ(decode_element(Format::mxfp4, code), kFp4[code]);
    EXPECT_EQ(decode_element(Format::nvfp4, code | 0xf8), -kFp4[code]);
  }
  EXPECT_EQ(decode(kE4M3, 0x01), 0x1p-9F);
  EXPECT_EQ(decode(kE4M3, 0xfe), -448);
  EXPECT_TRUE(std::isnan(decode(kE4M3, 0x7f)));
  EXPECT_EQ(decode(kE5M2, 0x01), 0x1p-16F);
  EXPECT_EQ(decode(kE5M2, 0x7b), 57344);
  EXPECT_EQ(decode(kE5M2, 0xfc), -INFINITY);
  EXPECT_TRUE(std::isnan(decode(kE5M2, 0x7d)));
}

TEST(Minifloats, ScalesReachTheirEnds) {
  EXPECT_EQ(decode_scale(Format::mxfp8, 0), 0x1p-127F);
  EXPECT_EQ(decode_scale(Format::mxfp8, 254), 0x1p127F);
  EXPECT_TRUE(std::isnan(decode_scale(Format::mxfp4, 255)));
  EXPECT_EQ(decode_scale(Format::nvfp4, 0x7e), 448);
}

TEST(Minifloats, RoundToNearestEvenAndSaturate) {
  for (const Minifloat type : {kE4M3, kE5M2, kE2M1}) {
    const int top = encode(type, INFINITY);
    EXPECT_EQ(decode(type, top), std::bit_cast<float>(type.largest_bits));
    EXPECT_EQ(encode(type, -0x1p127F), top | type.sign_bit);
    EXPECT_EQ(encode(type, -NAN), type.sign_bit - 1);
    for (int code = 0; code < top; ++code) {
      const float tie = (decode(type, code) + decode(type, code + 1)) / 2;
      EXPECT_EQ(encode(type, -decode(type, code)), code | type.sign_bit);
      EXPECT_EQ(encode(type, std::nextafter(tie, 0.F)), code);
      EXPECT_EQ(encode(type, tie), code + code % 2);
      EXPECT_EQ(encode(type, std::nextafter(tie, INFINITY)), code + 1);
    }
  }
}

TEST(DequantizeRow, StartsInsideAByteAndCrossesBlocks) {
  std::array<std::uint8_t, 17> data{};
  data[15] = 0x21;
  data[16] = 0xf3;
  std::array<std::uint8_t, 2> scales = {127, 129};
  const Quantized matrix = {TensorView::contiguous(data.data(), DType::uint8, {1, 17}),
                            TensorView::contiguous(scales.data(), DType::uint8, {1, 2}),
                            Format::mxfp4};
  std::array<float, 3> values{};
  cpu::dequantize_row(matrix, 0, 31, 3, values.data());
  EXPECT_EQ(values, (std::array{1.F, 1.5F * 4, -6.F * 4}));
}

TEST(QuantizeSelfCheck, PassesRightKernels) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    EXPECT_EQ(gpu::check_quantize(on_host, dtype, cpu::quantize), "");
  }
  EXPECT_EQ(gpu::check_dequantize(on_host, cpu::dequantize), "");
  EXPECT_EQ(gpu::check_convert_scales(on_host, cpu::convert_scales), "");
}

TEST(QuantizeSelfCheck, CatchesWrongOnes) {
  const auto always_round_up = [](const TensorView& x, const Quantized& out, Rounding) {
    cpu::quantize(x, out, Rounding::rceil);
  };
  const auto drop_the_global_scale = [](Quantized tensor, const TensorView& out) {
    tensor.global_scale = nullptr;
    cpu::dequantize(tensor, out);
  };
  const auto write_past_the_end = [](const Quantized& tensor, const TensorView& out) {
    cpu::convert_scales(tensor, out);
    ++static_cast<std::uint8_t*>(out.data)[out.size()];
  };
  EXPECT_NE(gpu::check_quantize(on_host, DType::bfloat16, always_round_up), "");
  EXPECT_NE(gpu::check_dequantize(on_host, drop_the_global_scale), "");
  EXPECT_NE(gpu::check_convert_scales(on_host, write_past_the_end), "");
}

}  // namespace
}  // namespace truetile
