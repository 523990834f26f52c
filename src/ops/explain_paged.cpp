#include "base/text.hpp"
#include "ops/explain.hpp"
#include "ops/kvcache/api.hpp"
#include "ops/paged/api.hpp"

namespace truetile {
namespace {

std::string describe_paged(const PagedProblem& problem) {
  const AttentionProblem& attention = problem.attention;
  const AttentionShape& shape = attention.shape;
  std::string description =
      text("paged attention, ", attention.dtype, ", ", problem.requests, " requests with ",
           shape.queries, problem.query_offsets ? " queries in all" : " queries each", " on up to ",
           shape.keys, " keys, heads ", shape.heads, "/", shape.kv_heads, ", dims ", shape.head_dim,
           "/", shape.value_dim, ", ", problem.k.dtype, " pages of ", problem.table.page_size);
  const auto [left, right] = attention.reach;
  constexpr int kUnbounded = kernels::Reach::kUnbounded;
  if (right < kUnbounded) description += right == 0 ? ", causal" : text(", right bound ", right);
  if (left < kUnbounded) description += text(", left bound ", left);
  description += describe_scores(attention);
  if (problem.num_splits > 0) description += text(", ", problem.num_splits, " splits");
  return description;
}

ops::Explanation explain(const PagedProblem& problem, const TargetOverride& target,
                         const Settings& settings) {
  ops::Explanation explanation(describe_paged(problem), problem.q.device, target);
  if (const auto& gpu = explanation.target())
    explanation.choose_paged(problem, *gpu, plan::rank_paged(problem, *gpu, settings));
  return explanation;
}

}  // namespace

Plan explain_paged_attention(const PagedInputs& inputs, const PagedOptions& options,
                             const TargetOverride& target, const Settings& settings) {
  return explain(ops::validate(inputs, options), target, settings).plan();
}

Plan explain_kvcache_attention(const KvCacheInputs& inputs, const PagedOptions& options,
                               const TargetOverride& target, const Settings& settings) {
  ops::Explanation explanation = explain(ops::validate(inputs, options).paged, target, settings);
  if (explanation.target())
    explanation.add_helper(plan::Helper::step_cache, "appends the new tokens, and finds the pages");
  return std::move(explanation).plan();
}

}  // namespace truetile
