#include "ops/quantize/api.hpp"

#include <algorithm>
#include <cmath>

#include "base/checked.hpp"
#include "base/checks.hpp"
#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cuda/scaled_mm.hpp"
#include "ops/gemm/api.hpp"
#include "truetile/rehearsal.hpp"
#include "truetile/scaled_mm.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

constexpr PartNames kPartsOfA = {"a.data", "a.scales", "a.global_scale"};
constexpr PartNames kPartsOfB = {"b.data", "b.scales", "b.global_scale"};

struct Matrix {
  int64_t rows;
  int64_t columns;
};

Matrix validate_matrix(const char* name, std::span<const int64_t> shape, const char* axes) {
  if (shape.size() != 2) fail(name, " has shape ", shape, "; ", axes, " is accepted");
  if (std::ranges::max(shape) > kMaxProductSize) {
    fail(name, " has shape ", shape, "; sizes up to 2^30 are accepted");
  }
  return {shape[0], shape[1]};
}

// Sets problem.a, given problem.b.
Matrix validate_a(const BlockScaled& a, ScaledMmProblem& problem) {
  const auto [quantized, values] = validate(a, kPartsOfA);
  require_same_device({"a", a.data}, {"b", problem.b.data});
  const bool nvfp4 = problem.b.format == kernels::Format::nvfp4;
  if ((a.format == Format::nvfp4) != nvfp4) {
    fail("a has format ", name_of(a.format), " and b has ", format_name(problem.b.format), "; ",
         nvfp4 ? "nvfp4" : "mxfp8, mxfp8_e5m2, mxfp4", ", float16 and bfloat16 are accepted for a");
  }
  problem.a = quantized;
  return validate_matrix("a", values.span(), "(M, K)");
}

Matrix validate_a(const TensorView& a, ScaledMmProblem& problem) {
  require_tensor({"a", a}, 2, "(M, K)");
  require_same_device({"a", a}, {"b", problem.b.data});
  if (a.dtype != DType::float16 && a.dtype != DType::bfloat16) {
    fail("a has dtype ", a.dtype, "; float16, bfloat16 and a BlockScaled are accepted");
  }
  problem.a = a;
  return validate_matrix("a", shape_of(a), "(M, K)");
}

void require_depth(const ScaledMmProblem& problem, Matrix a) {
  if (a.columns != problem.k) {
    fail("a has shape (", a.rows, ", ", a.columns, "); (M, K) = (", a.rows, ", ", problem.k,
         ") is accepted, since b has shape (", problem.n, ", ", problem.k, ")");
  }
  const Quantized* quantized = problem.quantized_a();
  const bool fp4 = is_fp4(problem.b.format) || (quantized != nullptr && is_fp4(quantized->format));
  if (problem.k % (fp4 ? 32 : 16) != 0) {
    fail("a and b have K = ", problem.k, "; a multiple of ",
         fp4 ? "32 is accepted with FP4" : "16 is accepted");
  }
}

void validate_options(const ScaledMmOptions& options, ScaledMmProblem& problem) {
  const Argument b = {"b", problem.b.data};
  if (const auto* alpha = std::get_if<TensorView>(&options.alpha)) {
    problem.device_alpha = validate_scalar({"alpha", *alpha}, b);
  } else {
    problem.alpha = std::get<float>(options.alpha);
    if (!std::isfinite(problem.alpha)) {
      fail("alpha is ", problem.alpha, " as a float32; a finite number is accepted");
    }
  }
  if (options.bias) {
    const Argument bias = {"bias", *options.bias};
    if (bias.view.rank != 1)
      fail("bias has shape ", shape_of(bias.view), "; (N,) = (", problem.n, ",) is accepted");
    require_shape(bias, {problem.n}, "(N,)");
    require_floats(bias.name, bias.view.dtype);
    require_same_device(bias, b);
  }
  problem.bias = options.bias;
  problem.fast = options.fast;
}

}  // namespace

ScaledMmProblem validate(const ScaledMmInputs& inputs, const ScaledMmOptions& options) {
  const auto [quantized, values] = validate(inputs.b, kPartsOfB);
  const Matrix b = validate_matrix("b", values.span(), "(N, K)");
  ScaledMmProblem problem = {.n = b.rows, .k = b.columns, .b = quantized};
  const Matrix a =
      std::visit([&](const auto& held) { return validate_a(held, problem); }, inputs.a);
  problem.m = a.rows;
  require_depth(problem, a);
  validate_options(options, problem);
  return problem;
}

TensorView validate(const TensorView& out, const ScaledMmProblem& problem,
                    const ScaledMmInputs& inputs, const ScaledMmOptions& options) {
  const std::array outputs = {Argument{"out", out}};
  require_shape(outputs[0], {problem.m, problem.n}, "(M, N)");
  require_floats("out", out.dtype);
  if (problem.m > 0 && problem.n > 1 && out.strides[1] != 1) {
    fail("out has strides ", strides_of(out), "; only a last stride of 1 is accepted");
  }

  require_own_memory(outputs, parts_of(inputs.b, kPartsOfB));
  if (const auto* a = std::get_if<BlockScaled>(&inputs.a)) {
    require_own_memory(outputs, parts_of(*a, kPartsOfA));
  }
  const auto if_tensor = [](const char* name, const auto& argument) {
    const auto* tensor = std::get_if<TensorView>(&argument);
    return Argument{name, tensor != nullptr ? *tensor : kAbsent};
  };
  require_own_memory(outputs, std::array{Argument{"b", inputs.b.data}, if_tensor("a", inputs.a),
                                         if_tensor("alpha", options.alpha),
                                         optional_argument("bias", options.bias)});

  // The stride of an axis of size 1 can be anything.
  TensorView plain = out;
  plain.strides[1] = 1;
  if (problem.m == 1) plain.strides[0] = problem.n;
  return plain;
}

}  // namespace truetile::ops

namespace truetile {
namespace {

// Without the padding of swizzled scales, which need not be read.
std::int64_t bytes_of(const Quantized& matrix) {
  return matrix.data.size() + matrix.rows() * matrix.blocks();
}

std::int64_t bytes_of(const TensorView& matrix) { return matrix.size() * size_of(matrix.dtype); }

}  // namespace

void scaled_mm(const ScaledMmInputs& inputs, const TensorView& out, const ScaledMmOptions& options,
               const Execution& execution) {
  const ScaledMmProblem problem = ops::validate(inputs, options);
  const TensorView result = ops::validate(out, problem, inputs, options);
  if (result.device.is_cuda()) {
    cuda::scaled_mm(problem, result, execution);
  } else {
    in_default_float_mode([&] { cpu::scaled_mm(problem, result); });
  }
}

std::string rehearse_cublas_lt(const ScaledMmInputs& inputs, const TensorView& out,
                               const ScaledMmOptions& options, bool block_scales,
                               const Execution& execution) {
  const ScaledMmProblem problem = ops::validate(inputs, options);
  const TensorView result = ops::validate(out, problem, inputs, options);
  const Quantized* const a = problem.quantized_a();
  if (a == nullptr || a->format == kernels::Format::mxfp4 ||
      problem.b.format == kernels::Format::mxfp4 || !result.device.is_cuda() ||
      result.size() == 0 || problem.k == 0) {
    fail("a and b must be on a GPU, not empty, and in mxfp8, mxfp8_e5m2 or nvfp4");
  }
  return cuda::rehearse_cublas_lt(problem, result, block_scales, execution);
}

std::array<std::int64_t, 2> scaled_mm_shape(const ScaledMmInputs& inputs) {
  const ScaledMmProblem problem = ops::validate(inputs, {});
  return {problem.m, problem.n};
}

Cost scaled_mm_cost(const ScaledMmInputs& inputs, DType out_dtype) {
  const ScaledMmProblem problem = ops::validate(inputs, {});
  ops::require_floats("out", out_dtype);
  // With sizes up to 2^30, only the FLOPs can overflow.
  const std::int64_t a = std::visit([](const auto& held) { return bytes_of(held); }, problem.a);
  return {.flops = checked_product("the FLOP count", {2, problem.m, problem.n, problem.k}),
          .bytes = a + bytes_of(problem.b) + problem.m * problem.n * size_of(out_dtype)};
}

}  // namespace truetile
