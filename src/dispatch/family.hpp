// Where a kernel may run: the architectures of its family, less the exceptions in the rule table.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "dispatch/target.hpp"
#include "truetile/execution.hpp"

namespace truetile::dispatch {

// Kernels that need the same instructions.
struct Family {
  std::string_view name;          // as users see it
  std::array<int, 4> archs = {};  // if none is listed, all from Ampere on
  std::string_view needs;         // the objection on other architectures
  std::string_view suffix = {};   // of its target, which then has no PTX for later GPUs
  bool has_two_cta = false;
  bool is_library = false;      // another's kernels, which nobody compiles here
  bool needs_approval = false;  // see approval.hpp

  constexpr bool runs_on(int arch) const {
    return archs[0] == 0 || std::ranges::count(archs, arch) > 0;
  }
};

inline constexpr Family kSm100 = {
    .name = "sm100",
    .archs = {100, 103},
    .needs = "it needs a Blackwell GPU with tensor memory (sm_100 or sm_103)",
    .suffix = "a",
    .has_two_cta = true,
    .needs_approval = true};
inline constexpr Family kSm90 = {.name = "sm90",
                                 .archs = {90},
                                 .needs = "it needs a Hopper GPU (sm_90)",
                                 .suffix = "a",
                                 .has_two_cta = true};
inline constexpr Family kPortable = {.name = "portable",
                                     .needs = "it needs an Ampere GPU (sm_80) or a later one"};
inline constexpr Family kCublasLt = {.name = "cublaslt",
                                     .archs = {100, 103, 120},
                                     .needs = "it needs a Blackwell GPU (sm_100, sm_103 or sm_120)",
                                     .is_library = true};

// Why a ranking has the portable family's kernel.
inline constexpr std::string_view kPortableReason = "the portable kernel";

// Best first.
inline constexpr std::array kFamilies = {&kSm100, &kCublasLt, &kSm90, &kPortable};

// What the planner knows of a kernel, whatever its operation.
struct Traits {
  const Family& family;
  bool two_cta = false;
  Job job = Job::other;
};

inline constexpr int kEveryArch = 0;

// "Not these kernels on this architecture with a compiler in [first, last], because ...".
struct Rule {
  const Family* family = nullptr;  // every one
  bool only_two_cta = false;
  int arch = kEveryArch;
  CompilerVersion first;
  CompilerVersion last;
  std::string_view reason;
  std::optional<Job> job = {};  // every one

  bool applies(const Traits& kernel, const Target& target) const {
    return (family == nullptr || family == &kernel.family) && (kernel.two_cta || !only_two_cta) &&
           job.value_or(kernel.job) == kernel.job && (arch == kEveryArch || arch == target.arch) &&
           target.compiler && first <= *target.compiler && *target.compiler <= last;
  }
};

inline constexpr std::array kRules = {
    Rule{.first = {0, 0},
         .last = {kOldestCompiler.major, kOldestCompiler.minor - 1},
         .reason = "this NVRTC is too old to compile it"},
    Rule{.family = &kSm100,
         .first = {0, 0},
         .last = {12, 8},
         .reason = "it needs NVRTC 12.9 or later"},
};

// Pairs that are right but slow, so that two_cta = 'on' overrides it. The figure is the one that
// was published for FlashAttention-4.
inline constexpr Rule kSlowPairs = {
    .family = &kSm100,
    .only_two_cta = true,
    .first = {12, 0},
    .last = {12, 99},
    .reason = "under CUDA 12 such pairs are reported to be 18% slower; two_cta='on' overrides this",
    .job = Job::attention_forward};

inline constexpr std::string_view kAwaitsApproval =
    "it serves once `truetile verify` has found it right and faster on this GPU, or with kernels "
    "set to 'blackwell'";

// Why the kernel must not be used, or nothing if it may.
inline std::string_view objection(const Traits& kernel, const Target& target,
                                  const Settings& settings, std::span<const Rule> rules = kRules) {
  const Family& family = kernel.family;
  if (target.arch < kOldestArch) return kPortable.needs;
  if (!family.runs_on(target.arch)) return family.needs;
  if (&family != &kPortable && settings.kernels == Kernels::portable) {
    return "kernels is set to 'portable'";
  }
  for (const Rule& rule : rules) {
    if (rule.applies(kernel, target)) return rule.reason;
  }
  if (!family.suffix.empty() && target.ptx_arch != 0) return "later GPUs lack its instructions";
  if (kernel.two_cta && settings.two_cta == TwoCta::off) return "two_cta is set to 'off'";
  return {};
}

// Why a kernel that may be used is not chosen. It is still compiled by `truetile warm`.
inline std::string_view reservation(const Traits& kernel, const Target& target,
                                    const Settings& settings) {
  if (kernel.family.needs_approval && settings.kernels != Kernels::blackwell &&
      !target.approves(kernel.job))
    return kAwaitsApproval;
  return settings.two_cta != TwoCta::on && kSlowPairs.applies(kernel, target) ? kSlowPairs.reason
                                                                              : "";
}

}  // namespace truetile::dispatch
