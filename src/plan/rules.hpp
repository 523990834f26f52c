// Where a kernel may run: the architectures of its family, less the exceptions in the rule table.
#pragma once

#include <span>
#include <string_view>

#include "plan/target.hpp"
#include "truetile/execution.hpp"

namespace truetile::plan {

// What the planner knows of a kernel, whatever its operation.
struct Traits {
  std::string_view family;
  bool two_cta = false;
};

inline constexpr std::string_view kSm90 = "sm90";
inline constexpr std::string_view kPortable = "sm80";  // from Ampere on
inline constexpr std::string_view kCublasLt = "cublaslt";

inline constexpr std::string_view kEveryFamily = "*";
inline constexpr int kEveryArch = 0;

// "Not these kernels on this architecture with a compiler in [first, last], because ...".
struct Rule {
  std::string_view family;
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

}  // namespace truetile::plan
