#include "dispatch/family.hpp"

#include <algorithm>

namespace truetile::dispatch {
namespace {

constexpr std::array kRules = {
    Rule{.first = {0, 0},
         .last = {kOldestCompiler.major, kOldestCompiler.minor - 1},
         .reason = "this NVRTC is too old to compile it"},
};

bool applies(const Rule& rule, const Traits& kernel, const Target& target) {
  return (rule.family == nullptr || rule.family == &kernel.family) &&
         (kernel.two_cta || !rule.only_two_cta) &&
         (rule.arch == kEveryArch || rule.arch == target.arch) && target.compiler &&
         rule.first <= *target.compiler && *target.compiler <= rule.last;
}

}  // namespace

std::span<const Rule> rule_table() { return kRules; }

std::string_view objection(const Traits& kernel, const Target& target, const Settings& settings,
                           std::span<const Rule> rules) {
  const Family& family = kernel.family;
  if (target.arch < kOldestArch) return kPortable.needs;
  if (family.archs[0] != 0 && std::ranges::count(family.archs, target.arch) == 0)
    return family.needs;
  if (!family.suffix.empty() && target.ptx_arch != 0) return "later GPUs lack its instructions";
  if (&family != &kPortable && settings.kernels == Kernels::portable) {
    return "kernels is set to 'portable'";
  }
  for (const Rule& rule : rules) {
    if (applies(rule, kernel, target)) return rule.reason;
  }
  if (kernel.two_cta && settings.two_cta == TwoCta::off) return "two_cta is set to 'off'";
  return {};
}

}  // namespace truetile::dispatch
