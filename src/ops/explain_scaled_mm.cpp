#include "base/text.hpp"
#include "ops/block_scaled_arguments.hpp"
#include "ops/explain.hpp"
#include "ops/scaled_mm_arguments.hpp"

namespace truetile {
namespace {

std::string describe(const Quantized& operand) {
  return text(operand.swizzled ? "swizzled " : "", ops::format_name(operand.format));
}

std::string describe(const TensorView& operand) { return text(operand.dtype); }

std::string describe(const ScaledMmProblem& problem) {
  const std::string a = std::visit([](const auto& held) { return describe(held); }, problem.a);
  return text("scaled_mm, ", a, " by ", describe(problem.b), ", M ", problem.m, ", N ", problem.n,
              ", K ", problem.k, problem.bias ? ", bias" : "", problem.fast ? ", fast" : "");
}

}  // namespace

Plan explain_scaled_mm(const ScaledMmInputs& inputs, const ScaledMmOptions& options,
                       const TargetOverride& target, const Settings& /*settings*/) {
  const ScaledMmProblem problem = ops::validate(inputs, options);
  ops::Explanation explanation(describe(problem), problem.b.data.device, target);
  return std::move(explanation).plan();
}

}  // namespace truetile
