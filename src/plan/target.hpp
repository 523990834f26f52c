// The machine that a plan is for.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace truetile::plan {

struct CompilerVersion {
  int major = 0;
  int minor = 0;

  auto operator<=>(const CompilerVersion&) const = default;
};

struct Target {
  int arch = 0;                                  // 90 for sm_90
  std::optional<CompilerVersion> compiler = {};  // if unknown, no rule about compilers applies
  int multiprocessors = 132;                     // an H100's, unless the GPU is known
};

int parse_arch(std::string_view name);
CompilerVersion parse_compiler(std::string_view version);

std::string arch_name(int arch);
std::string describe(const Target& target);

}  // namespace truetile::plan
