#include "plan/rules.hpp"

#include <array>

namespace truetile::plan {
namespace {

constexpr std::array kRules = {
    Rule{.family = kEveryFamily,
         .arch = kEveryArch,
         .first = {0, 0},
         .last = {kOldestCompiler.major, kOldestCompiler.minor - 1},
         .reason = "this NVRTC is too old to compile it"},
};

bool applies(const Rule& rule, const Traits& kernel, const Target& target) {
  return (rule.family == kEveryFamily || rule.family == kernel.family) &&
         (kernel.two_cta || !rule.only_two_cta) &&
         (rule.arch == kEveryArch || rule.arch == target.arch) && target.compiler &&
         rule.first <= *target.compiler && *target.compiler <= rule.last;
}

}  // namespace

std::span<const Rule> rule_table() { return kRules; }

std::string_view objection(const Traits& kernel, const Target& target, const Settings& settings,
                           std::span<const Rule> rules) {
  if (target.arch < kOldestArch) return "it needs an Ampere GPU (sm_80) or a later one";
  if (kernel.family == kSm90 && target.arch != 90) return "it needs a Hopper GPU (sm_90)";
  if (kernel.family == kSm90 && target.ptx_arch != 0)
    return "later GPUs lack Hopper's instructions";
  if (kernel.family == kCublasLt && target.arch != 100 && target.arch != 103 && target.arch != 120)
    return "it needs a Blackwell GPU (sm_100, sm_103 or sm_120)";
  if (kernel.family != kPortable && settings.kernels == Kernels::portable) {
    return "kernels is set to 'portable'";
  }
  for (const Rule& rule : rules) {
    if (applies(rule, kernel, target)) return rule.reason;
  }
  if (kernel.two_cta && settings.two_cta == TwoCta::off) return "two_cta is set to 'off'";
  return {};
}

}  // namespace truetile::plan
