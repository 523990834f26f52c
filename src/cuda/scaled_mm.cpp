#include "cuda/scaled_mm.hpp"

#include "cuda/enqueue.hpp"
#include "cuda/gemm_launch.hpp"
#include "cuda/gemm_trial.hpp"

namespace truetile::cuda {
namespace {

using plan::GemmConfig;
using plan::PortableGemmConfig;

std::string self_check(const GemmConfig& config, const runtime::Kernel& kernel,
                       runtime::Stream& stream) {
  return try_gemm(
      on_gpu(stream), config,
      [&](const ScaledMmProblem& problem, const TensorView& out, int splits) {
        GemmKernels kernels;
        (config.kernel == plan::Gemm::fp8 ? kernels.fp8 : kernels.exact)
            .emplace(GemmKernel{{config, kernel},
                                plan::gemm_grid(problem, config, splits, kTrialMultiprocessors)});
        launch_gemm(problem, out, kernels, stream);
      });
}

std::string check_exact(const plan::ExactGemm& config, const runtime::Kernel& kernel,
                        runtime::Stream& stream) {
  const auto* const portable = std::get_if<PortableGemmConfig>(&config);
  if (portable == nullptr) return self_check(std::get<GemmConfig>(config), kernel, stream);
  return try_gemm(on_gpu(stream), *portable,
                  [&](const ScaledMmProblem& problem, const TensorView& out, int /*splits*/) {
                    launch_gemm(problem, out, Proven<PortableGemmConfig>{*portable, kernel},
                                stream);
                  });
}

}  // namespace

void scaled_mm(const ScaledMmProblem& problem, const TensorView& out, const Execution& execution) {
  if (out.size() == 0) return;
  enqueue(out.device, execution, [&](runtime::Stream& stream) {
    const plan::Target target = target_of(stream.gpu());
    const auto [exact, kernel] = first_proven(
        stream.gpu(), plan::rank_exact(problem, target, execution.settings), check_exact);
    if (const auto* const portable = std::get_if<PortableGemmConfig>(&exact)) {
      launch_gemm(problem, out, Proven<PortableGemmConfig>{*portable, kernel}, stream);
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
    if (const auto fp8 = find_proven(
            stream.gpu(), plan::rank_fp8(problem, target, execution.settings), self_check)) {
      kernels.fp8.emplace(with_grid(*fp8));
    }
    launch_gemm(problem, out, kernels, stream);
  });
}

}  // namespace truetile::cuda
