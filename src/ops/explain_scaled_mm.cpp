#include "base/text.hpp"
#include "ops/explain.hpp"
#include "ops/gemm/api.hpp"
#include "plan/scaled_mm.hpp"

namespace truetile {
namespace {

void explain_kernels(const ScaledMmProblem& problem, const plan::Target& target,
                     const Settings& settings, ops::Explanation& explanation) {
  const auto ranking = plan::rank_exact(problem, target, settings);
  const auto native = plan::rank_cublas_lt(problem, target, settings);
  if (!native.empty() && explanation.choose(native)) {
    explanation.add_helper(plan::Helper::prepare_cublas_lt,
                           "lays out the scales, alpha and the bias");
    explanation.pass_over(ranking);
    return;
  }
  const auto exact = ops::Explanation(explanation).choose(ranking);  // on a copy, to look ahead
  const auto* const hopper = exact ? std::get_if<plan::GemmConfig>(&*exact) : nullptr;
  auto fp8 = plan::rank_fp8(problem, target, settings);
  for (auto& candidate : fp8) {
    if (hopper == nullptr && candidate.objection.empty()) {
      candidate.objection = "it needs one of Hopper's exact kernels behind it";
    }
  }
  if (!fp8.empty() && explanation.choose(fp8)) {
    explanation.add_helper(plan::Helper::fold,
                           "moves the scales into the codes, and judges the loss");
  }
  if (explanation.choose(ranking) && (hopper == nullptr || hopper->kernel == plan::Gemm::wide)) {
    explanation.add_helper(plan::Helper::widen, "turns the activations into bfloat16");
  }
}

}  // namespace

Plan ops::ScaledMm::plan(const ScaledMmProblem& problem, Device device,
                         const TargetOverride& target, const Settings& settings) const {
  Explanation explanation(describe(problem), device, target);
  if (const auto& gpu = explanation.target()) explain_kernels(problem, *gpu, settings, explanation);
  return std::move(explanation).plan();
}

}  // namespace truetile
