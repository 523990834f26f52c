#include "base/text.hpp"
#include "ops/explain.hpp"
#include "ops/kvcache/api.hpp"
#include "ops/paged/api.hpp"

namespace truetile {
namespace {

ops::Explanation explain(const PagedProblem& problem, const TargetOverride& target,
                         const Settings& settings) {
  ops::Explanation explanation(ops::PagedAttention::describe(problem), problem.q.device, target);
  if (const auto& gpu = explanation.target())
    explanation.choose_paged(problem, *gpu, plan::rank_paged(problem, *gpu, settings));
  return explanation;
}

}  // namespace

Plan ops::PagedAttention::plan(const PagedProblem& problem, Device, const TargetOverride& target,
                               const Settings& settings) const {
  return explain(problem, target, settings).plan();
}

Plan ops::KvCacheAttention::plan(const KvCacheProblem& problem, Device,
                                 const TargetOverride& target, const Settings& settings) const {
  ops::Explanation explanation = explain(problem.paged, target, settings);
  if (explanation.target())
    explanation.add_helper(plan::Helper::step_cache, "appends the new tokens, and finds the pages");
  return std::move(explanation).plan();
}

}  // namespace truetile
