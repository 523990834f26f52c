#include "base/text.hpp"
#include "ops/explain.hpp"
#include "ops/mla/api.hpp"

namespace truetile {

Plan ops::MlaDecode::plan(const MlaProblem& problem, Device device, const TargetOverride& target,
                          const Settings& settings) const {
  Explanation explanation(describe(problem), device, target);
  if (const auto& gpu = explanation.target())
    explanation.choose_paged(problem, *gpu, plan::rank_mla(problem, *gpu, settings));
  return std::move(explanation).plan();
}

}  // namespace truetile
