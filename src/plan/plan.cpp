#include "truetile/plan.hpp"

#include "base/text.hpp"

namespace truetile {

std::string to_string(const Plan& plan) {
  std::string lines = text("problem: ", plan.problem, "\ntarget:  ", plan.target,
                           "\nkernel:  ", plan.kernel.value_or("none"), "\nbecause: ", plan.reason);
  if (!plan.passed_over.empty()) lines += "\npassed over:";
  for (const KernelChoice& choice : plan.passed_over) {
    lines += text("\n  ", choice.kernel, ": ", choice.reason);
  }
  return lines;
}

}  // namespace truetile
