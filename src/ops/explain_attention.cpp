#include "ops/attention/api.hpp"
#include "ops/explain.hpp"
#include "plan/attention_backward.hpp"
#include "plan/attention_forward.hpp"

namespace truetile {
namespace {

using plan::Helper;

constexpr const char* kSchedules = "turns the offsets into tiles";

void explain_passes(const AttentionProblem& problem, const plan::Target& target,
                    const Settings& settings, ops::Explanation& explanation) {
  const auto keys = explanation.choose(plan::rank_key_passes(problem, target, settings));
  if (!keys) return;
  if (plan::pass_of(*keys) == kernels::sm90::Pass::fused) {
    explanation.add_helper(Helper::round_sums, "rounds the float32 sums of dQ");
  } else {
    explanation.choose(plan::rank_query_passes(problem, target, settings));
  }
  explanation.add_helper(Helper::backward_prepare, "computes dO . O");
  if (plan::split_heads(problem, *keys, target.multiprocessors).parts > 1) {
    explanation.add_helper(Helper::add_parts,
                           "too few key tiles fill the GPU, so heads are split too");
  }
  if (problem.sinks.data != nullptr) explanation.add_helper(Helper::sink_gradient, "dsinks");
  if (problem.packed) explanation.add_helper(Helper::schedule_packed, kSchedules);
}

}  // namespace

Plan ops::Attention::plan(const AttentionProblem& problem, Device device,
                          const TargetOverride& target, const Settings& settings) const {
  Explanation explanation(describe(problem), device, target);
  if (const auto& gpu = explanation.target()) {
    explanation.choose(plan::rank_forward(problem, *gpu, settings));
    if (problem.packed) explanation.add_helper(Helper::schedule_packed, kSchedules);
  }
  return std::move(explanation).plan();
}

Plan ops::AttentionBackwardPass::plan(const AttentionProblem& problem, Device device,
                                      const TargetOverride& target,
                                      const Settings& settings) const {
  Explanation explanation(describe(problem), device, target);
  if (const auto& gpu = explanation.target()) explain_passes(problem, *gpu, settings, explanation);
  return std::move(explanation).plan();
}

}  // namespace truetile
