#include "truetile/scaled_mm.hpp"

#include "base/checked.hpp"
#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cpu/scaled_mm.hpp"
#include "cuda/scaled_mm.hpp"
#include "ops/checks.hpp"
#include "ops/scaled_mm_arguments.hpp"
#include "truetile/rehearsal.hpp"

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
