#include <gtest/gtest.h>

#include <array>

#include "ops/quantize/api.hpp"
#include "support.hpp"

namespace truetile {
namespace {

using std::int64_t;

constexpr std::array kFormats = {Format::mxfp8, Format::mxfp8_e5m2, Format::mxfp4, Format::nvfp4};

// A random quantised matrix and its values, in buffers of their exact sizes.
struct Operand {
  Operand(int64_t rows, int64_t columns, Format format = Format::mxfp8, bool swizzled = false)
      : values({rows, columns}) {
    const BlockScaledStorage storage = storage_for(std::array{rows, columns}, format, swizzled);
    const auto allocate = [](std::vector<std::uint8_t>& bytes, const auto& shape, DType dtype) {
      bytes.resize(shape[0] * shape[1]);
      return TensorView::contiguous(bytes.data(), dtype, {shape[0], shape[1]});
    };
    tensor = {allocate(data, storage.data_shape, storage.data_dtype),
              allocate(scales, storage.scales_shape, storage.scales_dtype), format, swizzled};
    if (storage.needs_global_scale) tensor.global_scale = global_scale.view;
    std::minstd_rand random(rows);
    values.randomize(random);
    quantize(values.view, tensor);
    dequantize(tensor, values.view);
  }

  Floats values;
  Floats global_scale{{1}};
  std::vector<std::uint8_t> data;
  std::vector<std::uint8_t> scales;
  BlockScaled tensor;
};

void expect_right_product(int64_t m, int64_t n, int64_t k, Format format, bool swizzled) {
  const Operand a(m, k, format, swizzled);
  const Operand b(n, k, format, !swizzled);
  const Floats bias({n}, 3);
  const Floats out({m, n});
  scaled_mm({a.tensor, b.tensor}, out.view, {.alpha = -0.5F, .bias = bias.view});
  for (int64_t index = 0; index < m * n; ++index) {
    double sum = 0;
    for (int64_t i = 0; i < k; ++i) {
      sum += double{a.values.values[index / n * k + i]} * b.values.values[index % n * k + i];
    }
    ASSERT_NEAR(out.values[index], 3 - 0.5 * sum, 1e-5) << name_of(format) << " at " << index;
  }
}

TEST(ScaledMm, StaysInsideTensorsWithPartialTiles) {
  for (const Format format : kFormats) {
    expect_right_product(1, 259, 288, format, true);
    expect_right_product(259, 3, 288, format, false);
  }
  expect_right_product(65, 5, 48, Format::mxfp8, false);
}

TEST(ScaledMm, TakesEmptyTensorsWithoutMemory) {
  expect_right_product(0, 5, 32, Format::nvfp4, true);
  expect_right_product(5, 0, 32, Format::mxfp8, true);
  expect_right_product(3, 5, 0, Format::mxfp4, false);
}

TEST(ScaledMm, GlobalScalesMayMultiplyToLessThanAFloat) {
  Operand a(1, 32);
  const Floats plain({1, 1});
  scaled_mm({a.tensor, a.tensor}, plain.view);
  const Floats tiny({1}, 0x1p-100F);
  const Floats huge({1}, 0x1p120F);
  a.tensor.global_scale = tiny.view;
  const Floats out({1, 1});
  scaled_mm({a.tensor, a.tensor}, out.view, {.alpha = huge.view});
  EXPECT_EQ(out.values[0], plain.values[0] * 0x1p-80F);
}

TEST(ScaledMm, NamesWrongDTypesAndDevices) {
  const Operand a(2, 32);
  const Floats out({2, 2});
  EXPECT_EQ(message_of([&] { scaled_mm({a.values.view, a.tensor}, out.view); }),
            "a has dtype float32; float16, bfloat16 and a BlockScaled are accepted");
  TensorView bytes = out.view;
  bytes.dtype = DType::uint8;
  EXPECT_EQ(message_of([&] { scaled_mm({a.tensor, a.tensor}, bytes); }),
            "out has dtype uint8; float16, bfloat16 and float32 are accepted");

  BlockScaled b = a.tensor;
  const auto message = [&] { return message_of([&] { scaled_mm({a.tensor, b}, out.view); }); };
  b.data.device = Device::cuda(1);
  EXPECT_EQ(message(), "b.scales is on cpu; it must be on cuda:1, like b.data");
  b.scales.device = Device::cuda(1);
  EXPECT_EQ(message(), "a is on cpu; it must be on cuda:1, like b");
  b.format = Format::mxfp8_e5m2;
  EXPECT_EQ(message(),
            "b.data has dtype float8_e4m3fn; float8_e5m2 and uint8 are accepted for mxfp8_e5m2");
}

TEST(ScaledMm, CountsNeverWrap) {
  BlockScaled huge = Operand(0, 0).tensor;
  char byte = 0;
  huge.data = {&byte, DType::uint8, {}, 2, {1 << 30, 1 << 30}};
  huge.scales = {&byte, DType::uint8, {}, 2, {1 << 30, 1 << 25}};
  EXPECT_EQ(message_of([&] { scaled_mm_cost({huge, huge}); }),
            "the FLOP count does not fit 64 bits");
  EXPECT_EQ(
      message_of([] { storage_for(std::array{INT64_MAX, int64_t{0}}, Format::mxfp8, true); }),
      "x has shape (9223372036854775807, 0); 1 to 8 axes, each of size 0 to 2^60, are accepted");
}

TEST(BlockScaledOutputs, MustFitWhatIsWritten) {
  const Operand mx(2, 64);
  const Operand nv(2, 64, Format::nvfp4);
  BlockScaled out = nv.tensor;
  const auto message = [&] { return message_of([&] { quantize(mx.values.view, out); }); };
  out.global_scale.reset();
  EXPECT_EQ(message(), "out.global_scale is absent; quantising to nvfp4 writes one");
  out = mx.tensor;
  out.global_scale = nv.global_scale.view;
  EXPECT_EQ(message(), "out.global_scale is given; quantising to mxfp8 writes none");
  out = mx.tensor;
  out.data.shape[1] = 48;
  EXPECT_EQ(message(), "x has shape (2, 64); the shape of out's values = (2, 48) is accepted");
  out = mx.tensor;
  out.scales.strides = {1, 2};
  EXPECT_EQ(message(), "out.scales has strides (1, 2); only a contiguous tensor is accepted");
  out = mx.tensor;
  out.scales.data = out.data.data;
  EXPECT_EQ(message(),
            "out.scales overlaps the memory of out.data; only a separate buffer is accepted");

  EXPECT_EQ(message_of([&] { dequantize(mx.tensor, Floats({2, 32}).view); }),
            "out has shape (2, 32); (..., rows, K) = (2, 64) is accepted");
  EXPECT_EQ(message_of([&] { convert_scales(mx.tensor, mx.tensor.scales); }),
            "out has shape (2, 2); (..., rows, blocks) = (128, 4) is accepted");
}

}  // namespace
}  // namespace truetile
