#include "base/text.hpp"
#include "ops/explain.hpp"
#include "ops/mla/api.hpp"

namespace truetile {
namespace {

std::string describe_mla(const MlaProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  return text("MLA decode, ", problem.attention.dtype, ", ", problem.requests, " requests with ",
              shape.queries, " queries each on up to ", shape.keys, " keys, ", shape.heads,
              " heads, ", problem.k.dtype, " pages of ", problem.table.page_size,
              problem.num_splits > 0 ? text(", ", problem.num_splits, " splits") : "");
}

}  // namespace

Plan explain_mla_decode(const MlaInputs& inputs, const MlaOptions& options,
                        const TargetOverride& target, const Settings& settings) {
  const MlaProblem problem = ops::validate(inputs, options);
  ops::Explanation explanation(describe_mla(problem), inputs.q_nope.device, target);
  if (const auto& gpu = explanation.target())
    explanation.choose_paged(problem, *gpu, plan::rank_mla(problem, *gpu, settings));
  return std::move(explanation).plan();
}

}  // namespace truetile
