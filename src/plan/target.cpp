#include "plan/target.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.hpp"

namespace truetile::plan {
namespace {

struct Introduction {
  int arch;
  CompilerVersion compiler;
};

// The releases before kOldestCompiler are not told apart.
constexpr std::array<Introduction, 11> kIntroductions = {{{80, {}},
                                                          {86, {}},
                                                          {87, {}},
                                                          {88, {13, 0}},
                                                          {89, {}},
                                                          {90, {}},
                                                          {100, {12, 8}},
                                                          {103, {12, 9}},
                                                          {110, {13, 0}},
                                                          {120, {12, 8}},
                                                          {121, {12, 9}}}};

bool consume(std::string_view& rest, std::string_view prefix) {
  if (!rest.starts_with(prefix)) return false;
  rest.remove_prefix(prefix.size());
  return true;
}

bool consume(std::string_view& rest, int& number) {
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
  rest.remove_prefix(end - rest.data());
  return error == std::errc{} && number >= 0;
}

}  // namespace

std::vector<int> architectures_of(std::optional<CompilerVersion> compiler) {
  std::vector<int> known;
  for (const auto& [arch, since] : kIntroductions) {
    if (!compiler || since <= *compiler) known.push_back(arch);
  }
  return known;
}

int choose_ptx_arch(int arch, std::span<const int> known, bool stands_in) {
  // CUDA 13 renamed sm_101 to sm_110, so its PTX does not come before sm_103.
  constexpr int kRenamedArch = 101;
  int newest = 0;
  for (const int each : known) {
    if (each == arch || (each < arch && each != kRenamedArch)) newest = each;
  }
  if (arch < kOldestArch) return 0;
  return stands_in || newest != arch || arch > kNewestArch ? newest : 0;
}

int parse_arch(std::string_view name, std::string_view argument) {
  std::string_view rest = name;
  int arch = 0;
  if (!consume(rest, "sm_") || !consume(rest, arch) || !(rest.empty() || rest == "a")) {
    fail(argument, " is '", name, "'; a name such as 'sm_90' is accepted");
  }
  return arch;
}

CompilerVersion parse_compiler(std::string_view version) {
  std::string_view rest = version;
  CompilerVersion parsed;
  int build = 0;
  if (!consume(rest, parsed.major) || !consume(rest, ".") || !consume(rest, parsed.minor) ||
      (consume(rest, ".") && !consume(rest, build)) || !rest.empty()) {
    fail("compiler is '", version, "'; an NVRTC version such as '12.9' is accepted");
  }
  return parsed;
}

std::string arch_name(int arch) { return text("sm_", arch); }

std::string compiler_name(CompilerVersion version) {
  return text("NVRTC ", version.major, ".", version.minor);
}

std::string describe(const Target& target) {
  std::string words = arch_name(target.arch);
  if (target.ptx_arch != 0) words += text(" from compute_", target.ptx_arch, " PTX");
  if (target.compiler) words += ", " + compiler_name(*target.compiler);
  return words;
}

}  // namespace truetile::plan
