#include "plan/cublas_lt_gemm.hpp"

#include "base/text.hpp"
#include "plan/scaled_mm.hpp"

namespace truetile::plan {
namespace {

using kernels::Format;

constexpr int kFirstBlackwell = 100;

std::string_view misfit(const ScaledMmProblem& problem, const CublasLtGemm& config) {
  if (config.a == Format::mxfp4 || config.b == Format::mxfp4) return "it does not take mxfp4";
  if (config.a == Format::mxfp8_e5m2 && config.b == Format::mxfp8_e5m2) {
    return "it takes mxfp8_e5m2 on only one side";
  }
  if (problem.k == 0 || problem.k % 32 != 0 || problem.n % 8 != 0) {
    return "it needs K to be a positive multiple of 32, and N of 8";
  }
  // Sums of MX blocks can be large enough to make up for a factor that float32 rounds to 0.
  if (config.b != Format::nvfp4 &&
      (problem.quantized_a()->global_scale != nullptr || problem.b.global_scale != nullptr)) {
    return "it takes a global scale only with nvfp4";
  }
  if (problem.bias && problem.bias->dtype == DType::float32) return "it takes no float32 bias";
  if (problem.m <= kMostTokensWithoutScratch) {
    return "so few tokens do not pay for a copy of the weights' scales";
  }
  return {};
}

}  // namespace

Traits traits_of(const CublasLtGemm& /*config*/) { return {kCublasLt}; }

KernelSpec spec_of(const CublasLtGemm& config) {
  return {.name = text("cublaslt_gemm_", format_name(config.a), "_", format_name(config.b),
                       config.bias ? "_bias" : "")};
}

Ranking<CublasLtGemm> rank_cublas_lt(const ScaledMmProblem& problem, const Target& target,
                                     const Settings& settings) {
  const Quantized* const a = problem.quantized_a();
  if (a == nullptr || target.arch < kFirstBlackwell) return {};
  const CublasLtGemm config = {a->format, problem.b.format, problem.bias.has_value()};
  const std::string_view ruled_out = objection(traits_of(config), target, settings);
  return {{config, "exact; block-scaled tensor cores, if cuBLASLt is present and takes the call",
           ruled_out.empty() ? misfit(problem, config) : ruled_out}};
}

}  // namespace truetile::plan
