#include "cuda/gemm_trial.hpp"

#include <cmath>
#include <random>

#include "base/text.hpp"
#include "cpu/elements.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/quantize/problem.hpp"

namespace truetile::cuda {
namespace {

using kernels::Format;
using kernels::round_up;
using plan::Gemm;
using std::int64_t;

constexpr float kExactTolerance = 1e-4F;

struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;
  std::variant<Format, DType> a;
  Format b;
  bool swizzled;
  DType out;
  int splits = 1;
  int steepness = 1;  // blocks of `a` lie this many binades above or below the rest, against `b`'s
  std::optional<DType> bias = DType::float16;
};

class GemmTrial {
 public:
  explicit GemmTrial(const GemmShape& shape) : shape_(shape) {
    // Everything starts as NaN, and so stays the padding of the scales and of the result's rows.
    memory_.assign(kSlots * slot_bytes(), '\xff');
    const ScaledMmProblem problem = problem_at(memory_.data());
    std::visit([&](const auto& a) { draw(a, shape.m, shape.steepness); }, problem.a);
    draw(problem.b, shape.n, -shape.steepness);
    if (const auto& bias = problem.bias) {
      draw(TensorView::contiguous(bias->data, bias->dtype, {1, shape.n}), 1, 0);
    }
  }

  // An error counts relative to the root mean square of the result.
  std::string run(const Placement& place, const GemmBackend& backend, bool writes,
                  float tolerance) {
    std::vector<char> theirs = memory_;
    place(theirs, [&](char* base) { backend(problem_at(base), out_at(base), shape_.splits); });
    if (writes) cpu::scaled_mm(problem_at(memory_.data()), out_at(memory_.data()));
    const std::vector<float> got = result_in(theirs);
    const std::vector<float> wanted = result_in(memory_);
    float squares = 0;
    for (const float value : wanted) squares += std::isnan(value) ? 0 : value * value;
    const float limit = tolerance * std::sqrt(squares / static_cast<float>(shape_.m * shape_.n));
    const float rounding = shape_.out == DType::float32 ? 0 : 0x1p-7F;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const bool agree = std::isnan(wanted[i]) ? std::isnan(got[i])
                                               : std::abs(got[i] - wanted[i]) <=
                                                     limit + rounding * std::abs(wanted[i]);
      if (agree) continue;
      return text("element (", i / row_stride(), ", ", i % row_stride(), ") is ", got[i],
                  " where the CPU gives ", wanted[i], " (M ", shape_.m, ", N ", shape_.n, ", K ",
                  shape_.k, ")");
    }
    return {};
  }

 private:
  enum Slot : std::uint8_t { kA, kAScales, kB, kBScales, kBias, kOut, kSlots };

  int64_t row_stride() const { return round_up<int64_t>(shape_.n + 1, 8); }

  int64_t slot_bytes() const {
    const int64_t rows = round_up<int64_t>(std::max(shape_.m + 1, shape_.n), kernels::kSwizzleRows);
    return rows * std::max(shape_.k, row_stride() * 2) * 2;
  }

  Quantized quantized_at(char* data, int64_t rows, Format format) const {
    const int64_t blocks = kernels::ceil_div<int64_t>(shape_.k, block_size(format));
    char* const scales = data + slot_bytes();
    return {
        TensorView::contiguous(data, DType::uint8, {rows, shape_.k / elements_per_byte(format)}),
        shape_.swizzled
            ? TensorView::contiguous(scales, DType::uint8,
                                     {round_up<int64_t>(rows, kernels::kSwizzleRows),
                                      round_up<int64_t>(blocks, kernels::kSwizzleBlocks)})
            : TensorView::contiguous(scales + 1, DType::uint8, {rows, blocks}),
        format, shape_.swizzled,
        format == Format::nvfp4 ? reinterpret_cast<float*>(scales + slot_bytes()) - 1 : nullptr};
  }

  ScaledMmProblem problem_at(char* base) const {
    const auto slot = [&](Slot index) { return base + index * slot_bytes(); };
    ScaledMmProblem problem = {.m = shape_.m,
                               .n = shape_.n,
                               .k = shape_.k,
                               .b = quantized_at(slot(kB), shape_.n, shape_.b),
                               .alpha = 0.3F};
    if (shape_.bias) problem.bias = TensorView::contiguous(slot(kBias), *shape_.bias, {shape_.n});
    if (const auto* const format = std::get_if<Format>(&shape_.a)) {
      problem.a = quantized_at(slot(kA), shape_.m, *format);
    } else {
      problem.a = TensorView::contiguous(slot(kA), std::get<DType>(shape_.a), {shape_.m, shape_.k});
    }
    return problem;
  }

  TensorView out_at(char* base) const {
    TensorView out =
        TensorView::contiguous(base + kOut * slot_bytes(), shape_.out, {shape_.m, shape_.n});
    out.strides[0] = row_stride();
    return out;
  }

  // With the padding of its rows, and one row more.
  std::vector<float> result_in(std::vector<char>& memory) const {
    std::vector<float> values((shape_.m + 1) * row_stride());
    cpu::read_row(as_one_row(out_at(memory.data()), std::ssize(values)), {0, 0, 0}, values.data(),
                  1);
    return values;
  }

  static TensorView as_one_row(const TensorView& tensor, int64_t size) {
    return TensorView::contiguous(tensor.data, tensor.dtype, {1, 1, 1, size});
  }

  // Rows differ in size, and so do the later blocks of a row, by `slope` binades each way.
  std::vector<float> random_rows(int64_t rows, int64_t columns, int slope) {
    std::uniform_real_distribution<float> uniform(-1, 1);
    std::vector<float> values(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t block = i % columns / 32;
      const int exponent =
          static_cast<int>(i / columns % 3 + (block > 8 ? (block % 3 - 1) * slope : 0));
      values[i] = std::ldexp(uniform(random_), exponent);
    }
    return values;
  }

  void draw(const TensorView& plain, int64_t rows, int slope) {
    const std::vector<float> values = random_rows(rows, plain.shape[1], slope);
    cpu::write_row(as_one_row(plain, plain.size()), {0, 0, 0}, values.data(), 1);
  }

  void draw(const Quantized& tensor, int64_t rows, int slope) {
    std::vector<float> values = random_rows(rows, shape_.k, slope);
    cpu::quantize(TensorView::contiguous(values.data(), DType::float32, {rows, shape_.k}), tensor,
                  Rounding::rceil);
    if (!tensor.swizzled) return;
    const kernels::ScaleLayout layout = {tensor.scales.shape[1], true};
    for (int64_t row = 0; row < tensor.scales.shape[0]; ++row) {
      for (int64_t block = row < rows ? tensor.blocks() : 0; block < layout.row_bytes; ++block) {
        static_cast<std::uint8_t*>(tensor.scales.data)[layout.offset(row, block)] = 0xff;
      }
    }
  }

  GemmShape shape_;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): a trial must repeat
  std::vector<char> memory_;
};

// The format that activations take in place of `a`, beside weights of format `b`.
Format paired(Format a, Format b) { return b == Format::nvfp4 ? b : a; }

// Between them they take every format of activations, both layouts and every way of writing.
std::vector<GemmShape> shapes_for(const plan::GemmConfig& config) {
  const Format b = config.format;
  if (config.kernel == Gemm::fp8) {
    return {{300, 520, 672, Format::mxfp8, Format::mxfp4, true, DType::bfloat16},
            {270, 131, 336, Format::mxfp8_e5m2, Format::mxfp8, false, DType::float32},
            // Long enough for the product to fold some rows itself.
            {20, 300, 1952, Format::mxfp8, Format::mxfp8, true, DType::float16}};
  }
  if (config.kernel == Gemm::skinny) {
    return {{16, 251, 2592, paired(Format::mxfp8, b), b, false, DType::float32, 1, 4},
            {7, 70, 2208, DType::float16, b, true, DType::float32},
            {11, 9, 8352, DType::bfloat16, b, false, DType::bfloat16},
            {3, 33, 416, paired(Format::mxfp4, b), b, true, DType::float16},
            {9, 33, 416, paired(Format::mxfp8_e5m2, b), b, true, DType::float32}};
  }
  const int64_t m = config.tokens + 13;
  return {
      {m, 392, 672, paired(Format::mxfp8, b), b, true, DType::bfloat16},
      {m / 2, 131, 928, DType::float16, b, false, DType::float32, config.cluster_size == 1 ? 3 : 1},
      {m, 9, 96, DType::bfloat16, b, false, DType::float16},
      {m, 9, 96, paired(Format::mxfp4, b), b, false, DType::float32},
      {5, 9, 96, paired(Format::mxfp8_e5m2, b), b, true, DType::float32}};
}

// The first has four rounds and part of a fifth, and the third more than a group of tiles.
std::vector<GemmShape> shapes_for(const plan::PortableGemmConfig& config) {
  const Format b = config.format;
  const int64_t m = config.tokens + 13;
  const int64_t n = config.features() + 43;
  const int64_t round = int64_t{config.depth_warps()} * kernels::kStepDepth;
  return {{m, n, 4 * round + 32, paired(Format::mxfp8, b), b, true, DType::bfloat16},
          {m / 2, n, round + 160, DType::float16, b, false, DType::float32},
          {8 * m, 9, is_fp4(b) ? 32 : 48, DType::bfloat16, b, false, DType::float16},
          {m, 9, 96, paired(Format::mxfp4, b), b, false, DType::float32},
          {5, 139, 288, paired(Format::mxfp8_e5m2, b), b, true, DType::float32}};
}

// Rows and blocks that fill tiles of scales in part, and then exactly; every type of result.
std::vector<GemmShape> shapes_for(const plan::CublasLtGemm& config) {
  std::vector<GemmShape> shapes = {{141, 264, 672, config.a, config.b, true, DType::float32},
                                   {270, 136, 288, config.a, config.b, false, DType::bfloat16},
                                   {256, 128, 256, config.a, config.b, true, DType::float16}};
  for (GemmShape& shape : shapes) {
    shape.bias = shape.out == DType::float16 ? DType::float16 : DType::bfloat16;
    if (!config.bias) shape.bias.reset();
  }
  return shapes;
}

std::string try_shapes(const Placement& place, const std::vector<GemmShape>& shapes,
                       const GemmBackend& backend, float tolerance) {
  for (const GemmShape& shape : shapes) {
    std::string fault = GemmTrial(shape).run(place, backend, true, tolerance);
    if (!fault.empty()) return fault;
  }
  return {};
}

}  // namespace

std::string try_gemm(const Placement& place, const plan::GemmConfig& config,
                     const GemmBackend& backend) {
  const bool fp8 = config.kernel == Gemm::fp8;
  std::string fault = try_shapes(place, shapes_for(config), backend, fp8 ? 5e-3F : kExactTolerance);
  if (!fp8 || !fault.empty()) return fault;
  const GemmShape opposed = {130, 9, 672, Format::mxfp8, Format::mxfp8, false, DType::float32,
                             1,   8};
  return GemmTrial(opposed).run(place, backend, false, 0);
}

std::string try_gemm(const Placement& place, const plan::PortableGemmConfig& config,
                     const GemmBackend& backend) {
  return try_shapes(place, shapes_for(config), backend, kExactTolerance);
}

std::string try_gemm(const Placement& place, const plan::CublasLtGemm& config,
                     const GemmBackend& backend) {
  return try_shapes(place, shapes_for(config), backend, kExactTolerance);
}

}  // namespace truetile::cuda
