#include "cuda/cublas_lt_gemm.hpp"

#include <algorithm>

#include "base/float_mode.hpp"
#include "cuda/gather.hpp"
#include "cuda/gemm_launch.hpp"
#include "cuda/gemm_trial.hpp"
#include "gemm/params.hpp"
#include "runtime/cublas_lt.hpp"
#include "runtime/side_stream.hpp"

namespace truetile::cuda {
namespace {

namespace lt = runtime::lt;
using kernels::ceil_div;
using kernels::Format;
using kernels::PrepareCublasLtParams;
using std::int64_t;

constexpr int kAlignment = 16;  // of every address and row
constexpr int64_t kLeastWorkspace = 4 << 20;
constexpr int64_t kMostWorkspace = 32 << 20;  // what NVIDIA recommends from Hopper on

enum class Scales : std::uint8_t { of_blocks, ignored };

lt::Type type_of(DType dtype) {
  if (dtype == DType::float32) return lt::kFloat32;
  return dtype == DType::float16 ? lt::kFloat16 : lt::kBfloat16;
}

lt::Matrix codes_of(const PrepareCublasLtParams::Operand& operand, int64_t columns) {
  const kernels::BlockMatrix& codes = operand.source;
  const lt::Type fp8 = codes.format == Format::mxfp8 ? lt::kE4m3 : lt::kE5m2;
  return {const_cast<kernels::u8*>(codes.data), is_fp4(codes.format) ? lt::kE2m1 : fp8,
          operand.rows, columns, codes.row_bytes * elements_per_byte(codes.format)};
}

// What the planner cannot know, since it does not see `out`.
std::string misfit(const ScaledMmProblem& problem, const TensorView& out) {
  const auto row_bytes = static_cast<std::uintptr_t>(out.strides[0] * size_of(out.dtype));
  if ((reinterpret_cast<std::uintptr_t>(out.data) | row_bytes) % kAlignment != 0 ||
      out.strides[0] < problem.n) {
    return "the rows of out are not aligned to 16 bytes, or not in order";
  }
  if (problem.k > plan::part_depth(out.dtype)) {
    return text("beside a result of ", out.dtype, ", a K above ", plan::part_depth(out.dtype),
                " must be summed in parts");
  }
  const DType bias = out.dtype == DType::float16 ? DType::float16 : DType::bfloat16;
  if (problem.bias && problem.bias->dtype != bias) {
    return text("beside a result of ", out.dtype, ", cuBLASLt takes only a bias of ", bias);
  }
  return {};
}

// The scratch holds the scales of a, those of b, the scalars and the bias.
PrepareCublasLtParams lay_out(const ScaledMmProblem& problem, const TensorView& out,
                              runtime::Stream& stream) {
  const auto operand = [&](const Quantized& tensor) {
    return PrepareCublasLtParams::Operand{
        as_matrix(tensor, kAlignment, stream), static_cast<int>(tensor.rows()),
        ceil_div<int64_t>(tensor.rows(), kernels::kSwizzleRows) *
            ceil_div<int64_t>(tensor.blocks(), kernels::kSwizzleBlocks)};
  };
  PrepareCublasLtParams params = {
      .operands = {operand(std::get<Quantized>(problem.a)), operand(problem.b)},
      .blocks = static_cast<int>(problem.b.blocks()),
      .result = result_of(problem, out)};
  auto& [a, b] = params.operands;
  const int64_t scalars = (a.tiles + b.tiles) * kernels::kSwizzleTileBytes;
  const int64_t bias = scalars + kernels::kSwizzleTileBytes;
  auto* const scratch = static_cast<kernels::u8*>(lt::aligned_scratch(
      stream, bias + (problem.bias ? problem.n * size_of(DType::bfloat16) : 0)));
  a.scales = scratch;
  b.scales = scratch + a.tiles * kernels::kSwizzleTileBytes;
  params.scalars = reinterpret_cast<kernels::CublasLtScalars*>(scratch + scalars);
  if (problem.bias) params.bias = reinterpret_cast<kernels::u16*>(scratch + bias);
  return params;
}

std::string launch_matmul(const ScaledMmProblem& problem, const TensorView& out,
                          const runtime::Kernel& prepare, Scales scales, runtime::Stream& stream) {
  if (std::string reason = misfit(problem, out); !reason.empty()) return reason;
  PrepareCublasLtParams params = lay_out(problem, out, stream);
  const auto& [a, b] = params.operands;
  lt::Product product = {
      .tokens = codes_of(a, problem.k),
      .features = codes_of(b, problem.k),
      .out = {out.data, type_of(out.dtype), problem.m, problem.n, out.strides[0]},
      .scaling = problem.b.format == Format::nvfp4 ? lt::kE4m3Per16 : lt::kE8m0Per32,
      .token_scales = a.scales,
      .feature_scales = b.scales,
      .alpha = &params.scalars->alpha,
      .zero = &params.scalars->zero,
      .bias = params.bias,
      .bias_type = problem.bias ? type_of(problem.bias->dtype) : lt::kBfloat16,
      .most_workspace = static_cast<std::uint64_t>(
          std::clamp((problem.m + problem.n) * problem.k, kLeastWorkspace, kMostWorkspace))};
  if (std::min(product.tokens.row_stride, product.features.row_stride) < problem.k) {
    return "the rows of an operand overlap";
  }
  if (scales == Scales::ignored) {
    product.scaling = lt::kOneFloat;
    product.token_scales = product.feature_scales = &params.scalars->one;
  }
  constexpr int64_t kWarps = kernels::kPrepareCublasLtThreads / kernels::kWarpThreads;
  const int64_t blocks = std::min(ceil_div<int64_t>(a.tiles + b.tiles, kWarps),
                                  kWarps * stream.gpu().multiprocessors());
  return lt::multiply(product, stream, [&] {
    prepare.launch(stream, blocks, params, runtime::Kernel::Start::early);
  });
}

// Not by companion(), which would refuse it before Blackwell, where tests run it.
const Admission& preparing_kernel(runtime::Stream& stream) {
  constexpr auto kHelper = plan::Helper::prepare_cublas_lt;
  return Registry<plan::Helper>::shared().get(stream.gpu(), kHelper, [&] {
    return admit(stream, plan::spec_of(kHelper), [](const auto&...) { return std::string(); });
  });
}

// The verdict is not kept on disk, since it is on a library that can change under the same name.
// Only wrong numbers deserve a warning: that the library is absent or refuses is no fault.
Admission admit_library(runtime::Stream& caller, const plan::CublasLtGemm& config) {
  if (!lt::why_absent().empty()) return {{}, lt::why_absent()};
  const Admission& prepare = preparing_kernel(caller);
  if (!prepare.kernel) return prepare;

  const DefaultFloatMode mode;
  const runtime::SideStream side;
  runtime::CheckStream stream(side, caller);
  std::string refusal;
  const std::string fault = try_gemm(
      on_gpu(stream), config, [&](const ScaledMmProblem& problem, const TensorView& out, int) {
        refusal = launch_matmul(problem, out, *prepare.kernel, Scales::of_blocks, stream);
      });
  if (!refusal.empty()) return {{}, text("its self-check could not run: ", refusal)};
  if (fault.empty()) return prepare;
  const std::string failure = text("it failed its self-check: ", fault);
  warn(text("kernel ", plan::spec_of(config).name, " is disabled on ", caller.gpu().name(),
            " with cuBLASLt ", lt::version(), ", because ", failure));
  return {{}, failure};
}

}  // namespace

std::string multiply_by_cublas_lt(const plan::CublasLtGemm& config, const ScaledMmProblem& problem,
                                  const TensorView& out, runtime::Stream& stream) {
  const Admission& admission = Registry<plan::CublasLtGemm>::shared().get(
      stream.gpu(), config, [&] { return admit_library(stream, config); });
  if (!admission.kernel) return admission.failure;
  return launch_matmul(problem, out, *admission.kernel, Scales::of_blocks, stream);
}

std::string multiply_by_cublas_lt_unscaled(const ScaledMmProblem& problem, const TensorView& out,
                                           runtime::Stream& stream) {
  const Admission& prepare = preparing_kernel(stream);
  if (!prepare.kernel) return prepare.failure;
  return launch_matmul(problem, out, *prepare.kernel, Scales::ignored, stream);
}

}  // namespace truetile::cuda
