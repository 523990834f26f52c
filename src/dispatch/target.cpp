#include "dispatch/target.hpp"

#include <charconv>

#include "base/text.hpp"
#include "dispatch/family.hpp"
#include "runtime/toolchain.hpp"

namespace truetile::dispatch {
namespace {

// The release of NVRTC that brought an architecture. Those before kOldestCompiler count as one.
CompilerVersion introduction_of(int arch) {
  if (arch == 88 || arch == 110) return {13, 0};
  if (arch == 103 || arch == 121) return {12, 9};
  return arch >= 100 ? CompilerVersion{12, 8} : CompilerVersion{};
}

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

CompilerVersion compiler_version() {
  static const auto version =
      require_compiler(runtime::Toolchain::get().version, runtime::Toolchain::get().path);
  return version;
}

int planned_arch(const runtime::Gpu& gpu) {
  static const auto name = environment("TRUETILE_ARCH");
  if (!name) return gpu.arch;
  const int arch = parse_arch(*name, "TRUETILE_ARCH");
  if (arch < kOldestArch || arch > gpu.arch) {
    fail("TRUETILE_ARCH is '", *name, "'; from 'sm_80' to the GPU's own '", arch_name(gpu.arch),
         "' is accepted");
  }
  return arch;
}

// A driver loads machine code from any compiler of its major version, but no PTX from a later one.
void check_driver(const Target& target, CompilerVersion compiler) {
  const int cuda = runtime::driver_cuda_version();
  const CompilerVersion driver = {cuda / 1000, cuda % 1000 / 10};
  const bool ptx = target.ptx_arch != 0;
  if (ptx ? compiler <= driver : compiler.major <= driver.major) return;
  std::string message =
      text("the NVIDIA driver ", runtime::driver_version(), " is too old for ",
           ptx ? "PTX" : "kernels", " from ", compiler_name(compiler), "; update the driver");
  if (ptx ? kOldestCompiler <= driver : kOldestCompiler.major <= driver.major) {
    const std::string usable = text("NVRTC ", driver.major, ".", ptx ? text(driver.minor) : "x");
    message += runtime::Toolchain::get().warmed
                   ? text(", or run `truetile warm` again with ", usable)
                   : text(", or install ", usable, " and set TRUETILE_NVRTC to its libnvrtc.so");
  }
  throw Unsupported(message);
}

}  // namespace

std::vector<int> architectures_of(std::optional<CompilerVersion> compiler) {
  std::vector known = {80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};
  std::erase_if(known, [&](int arch) { return compiler && *compiler < introduction_of(arch); });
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

CompilerVersion require_compiler(const std::string& version, const std::string& path) {
  const CompilerVersion parsed = parse_compiler(version);
  if (parsed < kOldestCompiler) {
    fail<Unsupported>("NVRTC ", version, " (", path, ") is too old, and the kernels need ",
                      compiler_name(kOldestCompiler),
                      " or later; install a build of torch for a later CUDA, or set TRUETILE_NVRTC "
                      "to a later libnvrtc.so");
  }
  return parsed;
}

Target target_of(const runtime::Gpu& gpu) {
  if (gpu.arch < kOldestArch) {
    fail<Unsupported>(gpu.name, " is ", arch_name(gpu.arch),
                      ", and the kernels need Ampere (sm_80) or later; use a newer GPU, or keep "
                      "tensors on the CPU");
  }
  const int arch = planned_arch(gpu);
  const std::vector<int>& known = runtime::Toolchain::get().architectures;
  const Target target = {arch,         compiler_version(),
                         gpu.sms,      choose_ptx_arch(arch, known, arch != gpu.arch),
                         gpu.l2_bytes, kSm100.runs_on(arch) ? approvals_of(gpu) : Approvals{}};
  check_driver(target, compiler_version());
  return target;
}

Target without_margin(Target target, int sm_margin) {
  const int most = std::max(target.sms - 2, 0);  // a cluster needs two
  if (sm_margin < 0 || sm_margin > most) {
    fail("sm_margin is ", sm_margin, "; the GPU has ", target.sms, " SMs, so from 0 to ", most,
         " is accepted");
  }
  target.sms -= sm_margin;
  return target;
}

Target imagined_target(const TargetOverride& wanted, const runtime::Gpu* gpu) {
  Target target;
  if (gpu != nullptr) {
    target = {.arch = planned_arch(*gpu), .sms = gpu->sms};
    if (!wanted.compiler) target.compiler = compiler_version();
  }
  if (wanted.arch) target.arch = parse_arch(*wanted.arch);
  if (wanted.compiler) target.compiler = parse_compiler(*wanted.compiler);
  const bool stands_in = gpu != nullptr && !wanted.arch && target.arch != gpu->arch;
  target.ptx_arch = choose_ptx_arch(target.arch, architectures_of(target.compiler), stands_in);
  return target;
}

}  // namespace truetile::dispatch
