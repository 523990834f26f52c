#include "ops/quantize/api.hpp"

#include <algorithm>
#include <cmath>

#include "base/integers.hpp"
#include "base/text.hpp"
#include "ops/gemm/api.hpp"

namespace truetile::ops {
namespace {

using Matrix = std::array<int64_t, 2>;  // its rows and columns

Matrix validate_matrix(const char* name, std::span<const int64_t> shape, const char* axes) {
  if (shape.size() != 2) fail(name, " has shape ", shape, "; ", axes, " is accepted");
  if (std::ranges::max(shape) > kMaxGemmSize) {
    fail(name, " has shape ", shape, "; sizes up to 2^30 are accepted");
  }
  return {shape[0], shape[1]};
}

// Those that may multiply this one.
std::string_view partners_of(Format format) {
  if (has_float_scales(format)) return "fp8_1x128, fp8_128x128, fp8_rowwise";
  return format == Format::nvfp4 ? "nvfp4" : "mxfp8, mxfp8_e5m2, mxfp4";
}

// Sets problem.a, given problem.b.
Matrix validate_a(const BlockScaled& a, ScaledMmProblem& problem) {
  const auto [quantized, values] = validate(a, kPartsOfA);
  require_same_device({"a", a.data}, {"b", problem.b.data});
  require_partners("a", a.format, "b", problem.b.format);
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

void require_depth(const ScaledMmProblem& problem, int64_t columns) {
  if (columns != problem.k) {
    fail("a has shape (", problem.m, ", ", columns, "); (M, K) = (", problem.m, ", ", problem.k,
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

// Without the padding of swizzled scales, which need not be read.
int64_t bytes_of(const Quantized& matrix) {
  if (has_float_scales(matrix.format)) {
    return matrix.data.size() + matrix.scales.size() * size_of(matrix.scales.dtype);
  }
  return matrix.data.size() + matrix.rows() * matrix.blocks();
}

int64_t bytes_of(const TensorView& matrix) { return matrix.size() * size_of(matrix.dtype); }

}  // namespace

void require_partners(const char* a, Format of_a, const char* b, Format of_b) {
  if (scales_dtype_of(of_a) != scales_dtype_of(of_b)) {
    fail(a, " has format ", name_of(of_a), " and ", b, " has ", name_of(of_b), "; ",
         partners_of(of_b), ", float16 and bfloat16 are accepted for ", a);
  }
}

void require_whole_rows(Argument result) {
  const TensorView& view = result.view;
  if (view.shape[0] > 0 && view.shape[1] > 1 && view.strides[1] != 1)
    fail(result.name, " has strides ", strides_of(view), "; only a last stride of 1 is accepted");
}

TensorView as_gemm_result(TensorView result) {
  // The stride of an axis of size 1 can be anything.
  result.strides[1] = 1;
  if (result.shape[0] == 1) result.strides[0] = result.shape[1];
  return result;
}

std::string describe_operand(const Operand& operand) {
  const auto* const quantized = std::get_if<Quantized>(&operand);
  if (quantized == nullptr) return text(data_of(operand).dtype);
  return text(quantized->swizzled ? "swizzled " : "", name_of(quantized->format));
}

ScaledMmProblem ScaledMm::validate() {
  const auto [quantized, values] = ops::validate(inputs.b, kPartsOfB);
  const auto [n, k] = validate_matrix("b", values.span(), "(N, K)");
  ScaledMmProblem problem = {.n = n, .k = k, .b = quantized};
  const auto [m, columns] =
      std::visit([&](const auto& held) { return validate_a(held, problem); }, inputs.a);
  problem.m = m;
  require_depth(problem, columns);
  validate_options(options, problem);
  const DType dtype = out.view ? out.view->dtype : out_dtype.value_or(DType::bfloat16);
  out.expect({{problem.m, problem.n}, "(M, N)", dtype}, {"b.data", inputs.b.data});
  require_floats("out", dtype);
  if (out.view) require_whole_rows(out.argument());
  return problem;
}

std::string ScaledMm::describe(const ScaledMmProblem& problem) {
  return text("scaled_mm, ", describe_operand(problem.a), " by ", describe_operand(problem.b),
              ", M ", problem.m, ", N ", problem.n, ", K ", problem.k, problem.bias ? ", bias" : "",
              problem.fast ? ", fast" : "");
}

}  // namespace truetile::ops

namespace truetile {

void scaled_mm(const ScaledMmInputs& inputs, const TensorView& out, const ScaledMmOptions& options,
               const Execution& execution) {
  ops::ScaledMm op = {inputs, options};
  op.out.view = out;
  dispatch::run(op, execution);
}

std::array<int64_t, 2> scaled_mm_shape(const ScaledMmInputs& inputs) {
  const ScaledMmProblem problem = ops::ScaledMm{inputs}.validate();
  return {problem.m, problem.n};
}

Plan explain_scaled_mm(const ScaledMmInputs& inputs, const ScaledMmOptions& options,
                       const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::ScaledMm{inputs, options}, target, settings);
}

Cost scaled_mm_cost(const ScaledMmInputs& inputs, DType out_dtype) {
  const ScaledMmProblem problem =
      ops::ScaledMm{.inputs = inputs, .out_dtype = out_dtype}.validate();
  // With sizes up to 2^30, only the FLOPs can overflow.
  const int64_t a = std::visit([](const auto& held) { return ops::bytes_of(held); }, problem.a);
  return {.flops = checked_product("the FLOP count", {2, problem.m, problem.n, problem.k}),
          .bytes = a + ops::bytes_of(problem.b) + problem.m * problem.n * size_of(out_dtype)};
}

}  // namespace truetile
