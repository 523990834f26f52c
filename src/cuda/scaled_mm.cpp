#include "cuda/scaled_mm.hpp"

#include "cuda/cublas_lt_gemm.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/gemm_launch.hpp"
#include "cuda/gemm_trial.hpp"

namespace truetile::cuda {
namespace {

using plan::GemmConfig;
using plan::PortableGemmConfig;

std::string check_gemm(const GemmConfig& config, const runtime::Kernel& kernel,
                       runtime::Stream& stream) {
  return try_gemm(
      on_gpu(stream), config,
      [&](const ScaledMmProblem& problem, const TensorView& out, int splits) {
        GemmKernels kernels;
        (config.kernel == plan::Gemm::fp8 ? kernels.fp8 : kernels.exact)
            .emplace(GemmKernel{{config, kernel},
                                plan::gemm_grid(problem, config, splits, kTrialMultiprocessors)});
        launch_gemm(problem, out, kernels, kTrialPartSteps, stream);
      });
}

std::string check_exact(const plan::ExactGemm& config, const runtime::Kernel& kernel,
                        runtime::Stream& stream) {
  const auto* const portable = std::get_if<PortableGemmConfig>(&config);
  if (portable == nullptr) return check_gemm(std::get<GemmConfig>(config), kernel, stream);
  return try_gemm(on_gpu(stream), *portable,
                  [&](const ScaledMmProblem& problem, const TensorView& out, int /*splits*/) {
                    launch_gemm(problem, out, Proven<PortableGemmConfig>{*portable, kernel},
                                kTrialPartSteps, stream);
                  });
}

void multiply_by_own_kernels(const ScaledMmProblem& problem, const TensorView& out,
                             const plan::Target& target, const Settings& settings,
                             runtime::Stream& stream) {
  const int part_steps = plan::part_depth(out.dtype) / kernels::kStepDepth;
  const auto [exact, kernel] =
      first_proven(stream, plan::rank_exact(problem, target, settings), check_exact);
  if (const auto* const portable = std::get_if<PortableGemmConfig>(&exact)) {
    launch_gemm(problem, out, Proven<PortableGemmConfig>{*portable, kernel}, part_steps, stream);
    return;
  }
  const auto with_grid = [&](const Proven<GemmConfig>& proven) {
    const int splits = plan::best_splits(problem, proven.config, target.multiprocessors);
    return GemmKernel{proven,
                      plan::gemm_grid(problem, proven.config, splits, target.multiprocessors)};
  };
  GemmKernels kernels;
  kernels.exact.emplace(with_grid({std::get<GemmConfig>(exact), kernel}));
  // Without an FP8 kernel that works, the exact route serves alone.
  if (const auto fp8 = find_proven(stream, plan::rank_fp8(problem, target, settings), check_gemm)) {
    kernels.fp8.emplace(with_grid(*fp8));
  }
  launch_gemm(problem, out, kernels, part_steps, stream);
}

}  // namespace

void scaled_mm(const ScaledMmProblem& problem, const TensorView& out, const Execution& execution) {
  if (out.size() == 0) return;
  enqueue(out.device, execution, [&](runtime::Stream& stream) {
    const plan::Target target = target_of(stream.gpu());
    for (const auto& candidate : plan::rank_cublas_lt(problem, target, execution.settings)) {
      if (!candidate.objection.empty()) continue;
      if (multiply_by_cublas_lt(candidate.config, problem, out, stream).empty()) return;
    }
    multiply_by_own_kernels(problem, out, target, execution.settings, stream);
  });
}

std::string rehearse_cublas_lt(const ScaledMmProblem& problem, const TensorView& out,
                               bool block_scales, const Execution& execution) {
  const plan::CublasLtGemm config = {std::get<Quantized>(problem.a).format, problem.b.format,
                                     problem.bias.has_value()};
  std::string refusal;
  enqueue(out.device, execution, [&](runtime::Stream& stream) {
    refusal = block_scales ? multiply_by_cublas_lt(config, problem, out, stream)
                           : multiply_by_cublas_lt_unscaled(problem, out, stream);
    if (refusal.empty()) return;
    multiply_by_own_kernels(problem, out, target_of(stream.gpu()), execution.settings, stream);
  });
  return refusal;
}

}  // namespace truetile::cuda
