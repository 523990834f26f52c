// From rankings of kernels to the plan that a user reads.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "cuda/registry.hpp"
#include "truetile/plan.hpp"

namespace truetile::ops {

class Explanation {
 public:
  Explanation(std::string problem, Device device, const TargetOverride& wanted);

  // Empty if the CPU serves the call, and there is nothing to choose.
  const std::optional<plan::Target>& target() const { return target_; }

  // Records the candidate that would serve, as the main kernel if it is the first, and returns it.
  template <class Config>
  std::optional<Config> choose(const plan::Ranking<Config>& ranking) {
    std::optional<Config> chosen;
    for (const auto& [config, reason, objection] : ranking) {
      KernelChoice choice = {plan::spec_of(config).name, std::string(objection)};
      if (objection.empty() && gpu_ != nullptr) choice.reason = cuda::known_failure(*gpu_, config);
      const bool usable = choice.reason.empty();
      if (usable) choice.reason = reason;
      if (usable && !chosen) {
        chosen = config;
        record(std::move(choice), plan::traits_of(config).two_cta);
      } else {
        plan_.passed_over.push_back(std::move(choice));
      }
    }
    if (!chosen) give_up();
    return chosen;
  }

  // Records candidates that stand behind the kernel that was chosen.
  template <class Config>
  void pass_over(const plan::Ranking<Config>& ranking) {
    for (const auto& [config, reason, objection] : ranking) {
      plan_.passed_over.push_back(
          {plan::spec_of(config).name, std::string(objection.empty() ? reason : objection)});
    }
  }

  void add_helper(plan::Helper helper, const char* job);

  // The same for a kernel on a paged cache, with the helpers around it.
  template <class Problem, class Config>
  void choose_paged(const Problem& problem, const plan::Target& target,
                    const plan::Ranking<Config>& ranking) {
    const std::optional<Config> config = choose(ranking);
    if (!config) return;
    const plan::PagedDivision division = plan::divide(problem, *config, target.multiprocessors);
    if (division.teams == 0)
      add_helper(plan::Helper::schedule_paged, "divides the work, from the lengths");
    if (division.merged_rows > 0)
      add_helper(plan::Helper::merge_splits, "combines the parts of split requests");
  }

  Plan plan() && { return std::move(plan_); }

 private:
  void record(KernelChoice choice, bool two_cta);
  void give_up();

  Plan plan_;
  std::optional<plan::Target> target_;
  const runtime::Gpu* gpu_ = nullptr;  // if the plan is for this very GPU and compiler
};

}  // namespace truetile::ops
