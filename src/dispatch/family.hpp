// Where a kernel may run: the architectures of its family, less the exceptions in the rule table.
#pragma once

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
  bool is_library = false;  // another's kernels, which nobody compiles here
};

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

// Best first.
inline constexpr std::array kFamilies = {&kCublasLt, &kSm90, &kPortable};

// What the planner knows of a kernel, whatever its operation.
struct Traits {
  const Family& family;
  bool two_cta = false;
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
};

std::span<const Rule> rule_table();

// Why the kernel must not be used, or nothing if it may.
std::string_view objection(const Traits& kernel, const Target& target, const Settings& settings,
                           std::span<const Rule> rules = rule_table());

}  // namespace truetile::dispatch
