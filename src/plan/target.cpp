#include "plan/target.hpp"

#include <charconv>

#include "base/text.hpp"

namespace truetile::plan {
namespace {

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

int parse_arch(std::string_view name) {
  std::string_view rest = name;
  int arch = 0;
  if (!consume(rest, "sm_") || !consume(rest, arch) || !(rest.empty() || rest == "a")) {
    fail("arch is '", name, "'; a name such as 'sm_90' is accepted");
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

std::string describe(const Target& target) {
  if (!target.compiler) return arch_name(target.arch);
  return text(arch_name(target.arch), ", NVRTC ", target.compiler->major, ".",
              target.compiler->minor);
}

}  // namespace truetile::plan
