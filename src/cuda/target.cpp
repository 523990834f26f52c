#include "cuda/target.hpp"

#include "base/text.hpp"
#include "runtime/toolchain.hpp"

namespace truetile::cuda {
namespace {

plan::CompilerVersion compiler_version() {
  static const auto version =
      require_compiler(runtime::Toolchain::get().version(), runtime::Toolchain::get().path());
  return version;
}

int planned_arch(const runtime::Gpu& gpu) {
  static const auto name = environment("TRUETILE_ARCH");
  if (!name) return gpu.arch();
  const int arch = plan::parse_arch(*name, "TRUETILE_ARCH");
  if (arch < plan::kOldestArch || arch > gpu.arch()) {
    fail("TRUETILE_ARCH is '", *name, "'; from 'sm_80' to the GPU's own '",
         plan::arch_name(gpu.arch()), "' is accepted");
  }
  return arch;
}

// A driver loads machine code from any compiler of its major version, but no PTX from a later one.
void check_driver(const plan::Target& target, plan::CompilerVersion compiler) {
  const int cuda = runtime::driver_cuda_version();
  const plan::CompilerVersion driver = {cuda / 1000, cuda % 1000 / 10};
  const bool ptx = target.ptx_arch != 0;
  if (ptx ? compiler <= driver : compiler.major <= driver.major) return;
  std::string message =
      text("the NVIDIA driver ", runtime::driver_version(), " is too old for ",
           ptx ? "PTX" : "kernels", " from ", plan::compiler_name(compiler), "; update the driver");
  if (ptx ? plan::kOldestCompiler <= driver : plan::kOldestCompiler.major <= driver.major) {
    const std::string usable = text("NVRTC ", driver.major, ".", ptx ? text(driver.minor) : "x");
    message += runtime::Toolchain::get().warmed()
                   ? text(", or run `truetile warm` again with ", usable)
                   : text(", or install ", usable, " and set TRUETILE_NVRTC to its libnvrtc.so");
  }
  throw Unsupported(message);
}

}  // namespace

plan::CompilerVersion require_compiler(const std::string& version, const std::string& path) {
  const plan::CompilerVersion parsed = plan::parse_compiler(version);
  if (parsed < plan::kOldestCompiler) {
    fail<Unsupported>("NVRTC ", version, " (", path, ") is too old, and the kernels need ",
                      plan::compiler_name(plan::kOldestCompiler),
                      " or later; install a build of torch for a later CUDA, or set TRUETILE_NVRTC "
                      "to a later libnvrtc.so");
  }
  return parsed;
}

plan::Target target_of(const runtime::Gpu& gpu) {
  if (gpu.arch() < plan::kOldestArch) {
    fail<Unsupported>(gpu.name(), " is ", plan::arch_name(gpu.arch()),
                      ", and the kernels need Ampere (sm_80) or later; use a newer GPU, or keep "
                      "tensors on the CPU");
  }
  const int arch = planned_arch(gpu);
  const std::vector<int>& known = runtime::Toolchain::get().architectures();
  const plan::Target target = {arch, compiler_version(), gpu.multiprocessors(),
                               plan::choose_ptx_arch(arch, known, arch != gpu.arch())};
  check_driver(target, compiler_version());
  return target;
}

plan::Target imagined_target(const TargetOverride& wanted, const runtime::Gpu* gpu) {
  plan::Target target;
  if (gpu != nullptr) {
    target = {.arch = planned_arch(*gpu), .multiprocessors = gpu->multiprocessors()};
    if (!wanted.compiler) target.compiler = compiler_version();
  }
  if (wanted.arch) target.arch = plan::parse_arch(*wanted.arch);
  if (wanted.compiler) target.compiler = plan::parse_compiler(*wanted.compiler);
  const bool stands_in = gpu != nullptr && !wanted.arch && target.arch != gpu->arch();
  target.ptx_arch =
      plan::choose_ptx_arch(target.arch, plan::architectures_of(target.compiler), stands_in);
  return target;
}

}  // namespace truetile::cuda
