#include "truetile/plan.hpp"

#include "base/text.hpp"

namespace truetile {

std::string to_string(const Plan& plan) {
  std::string lines = text("problem: ", plan.problem, "\ntarget:  ", plan.target,
                           "\nkernel:  ", plan.kernel.value_or("none"), "\nbecause: ", plan.reason);
  const auto list = [&](const char* heading, const std::vector<KernelChoice>& choices) {
    if (!choices.empty()) lines += heading;
    for (const auto& [kernel, reason] : choices) lines += text("\n  ", kernel, ": ", reason);
  };
  list("\nhelped by:", plan.helpers);
  list("\npassed over:", plan.passed_over);
  return lines;
}

}  // namespace truetile
