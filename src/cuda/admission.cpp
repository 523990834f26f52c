#include "cuda/admission.hpp"

#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "plan/operations.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/side_stream.hpp"
#include "runtime/sources.hpp"
#include "runtime/toolchain.hpp"

namespace truetile::cuda {
namespace {

[[noreturn]] void ask_for_warming(const plan::KernelSpec& spec, const plan::Target& target,
                                  bool stands_in) {
  const runtime::Toolchain& toolchain = runtime::Toolchain::get();
  std::string only;
  for (const std::string& operation : plan::operation_names()) {
    if (plan::serves(spec.name, operation) || plan::helps(spec.name, operation))
      only = " --only " + operation;
  }
  fail<Unsupported>(
      "kernel ", spec.name, " is missing from TRUETILE_WARM_DIR, or damaged; with NVRTC ",
      toolchain.version(), " and the same TRUETILE_NVRTC_FLAGS, run `truetile warm --arch ",
      plan::arch_name(target.arch), stands_in ? " --ptx" : "", only, " --output ",
      shell_quoted(toolchain.path()), "`");
}

// What was wrong with the kernel; empty if nothing.
std::string verdict_on(const runtime::Kernel& kernel, const std::string& key,
                       const SelfCheck& self_check, const runtime::SideStream& side,
                       runtime::Stream& caller) {
  constexpr const char* kRetry = " (`truetile cache --clear` tries it again)";
  std::string fatal;
  const auto check = [&] {
    runtime::CheckStream stream(side, caller);
    try {
      return self_check(kernel, stream);
    } catch (const runtime::LostGpu& error) {
      fatal = error.what();
    }
    return fatal + kRetry;
  };
  std::string verdict = runtime::DiskCache::shared().get_or_risk(
      kernel.name() + ".verdict", key, check, text("a process ended during it", kRetry));
  if (!fatal.empty()) {
    fail<Error>(
        "kernel ", kernel.name(), " broke its self-check: ", fatal,
        "; this process cannot use the GPU any more, and later ones go without that kernel");
  }
  return verdict;
}

Admission try_kernel(runtime::Stream& caller, const plan::KernelSpec& spec,
                     const SelfCheck& self_check, const runtime::Kernel* beside) {
  const runtime::Gpu& gpu = caller.gpu();
  const runtime::Toolchain& toolchain = runtime::Toolchain::get();
  const plan::Target target = target_of(gpu);
  const runtime::Program program = program_of(spec, target);
  const runtime::SideStream side;

  std::optional<runtime::Kernel> kernel;
  try {
    const auto image = toolchain.image_of(spec.name, program);
    if (!image) ask_for_warming(spec, target, target.arch != gpu.arch());
    kernel.emplace(*image, target.code_arch(), spec.name, spec.threads, spec.shared_bytes);
    const std::string key =
        text(runtime::cache_key(toolchain.version(), program), "\n", gpu.name(), "\ndriver ",
             runtime::driver_version(), "\nall sources ", runtime::sources_digest(), " ",
             runtime::host_sources_digest(), beside != nullptr ? "\nbeside " + beside->name() : "");
    const std::string fault = verdict_on(*kernel, key, self_check, side, caller);
    if (!fault.empty()) return {{}, text("it failed its self-check: ", fault)};
  } catch (const runtime::CompileError& error) {
    return {{}, text("it does not compile: ", error.what())};
  } catch (const runtime::DriverError& error) {
    if (!error.refuses_kernel()) throw;
    return {{}, text(kernel ? "it does not launch: " : "it does not load: ", error.what())};
  }
  return {kernel, {}};
}

}  // namespace

runtime::Program program_of(const plan::KernelSpec& spec, const plan::Target& target) {
  const bool ptx = target.ptx_arch != 0;
  const std::string arch = ptx ? text("compute_", target.ptx_arch)
                               : text(plan::arch_name(target.arch), target.arch == 90 ? "a" : "");
  const std::string cluster =
      spec.cluster_size > 1 ? text("__cluster_dims__(", spec.cluster_size, ", 1, 1) ") : "";
  runtime::Program program = {
      .source = text("#include \"", spec.header, "\"\nusing namespace truetile::kernels;\n",
                     "extern \"C\" __global__ void __launch_bounds__(", spec.threads, ", 1) ",
                     cluster, spec.name, "(const __grid_constant__ ", spec.params, " params) {\n  ",
                     spec.type, "::run(params);\n}\n"),
      .flags = {"--gpu-architecture=" + arch, "--std=c++20", "--device-as-default-execution-space",
                "--ptxas-options=--verbose"},
      .ptx = ptx};
  std::istringstream extra(environment("TRUETILE_NVRTC_FLAGS").value_or(""));
  for (std::string flag; extra >> flag;) program.flags.push_back(flag);
  return program;
}

Admission admit(runtime::Stream& caller, const plan::KernelSpec& spec, const SelfCheck& self_check,
                const runtime::Kernel* beside) {
  Admission admission;
  in_default_float_mode([&] { admission = try_kernel(caller, spec, self_check, beside); });
  if (!admission.kernel) {
    warn(text("kernel ", spec.name, " is disabled on ", caller.gpu().name(), " with NVRTC ",
              runtime::Toolchain::get().version(), ", because ", admission.failure));
  }
  return admission;
}

}  // namespace truetile::cuda
