#include "dispatch/kernel.hpp"

#include "base/floats.hpp"
#include "base/text.hpp"
#include "dispatch/config_source.hpp"
#include "dispatch/launches.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"
#include "runtime/stream.hpp"
#include "runtime/toolchain.hpp"

namespace truetile::dispatch {
namespace {

[[noreturn]] void ask_for_warming(const Kernel& kernel, const Target& target, bool stands_in) {
  const runtime::Toolchain& toolchain = runtime::Toolchain::get();
  std::string only;
  for (const std::string& operation : operation_names()) {
    if (std::ranges::count(kernels_of({operation}, target, {}), &kernel) > 0)
      only = " --only " + operation;
  }
  fail<Unsupported>(
      "kernel ", kernel.spec().name, " is missing from TRUETILE_WARM_DIR, or damaged; with NVRTC ",
      toolchain.version, " and the same TRUETILE_NVRTC_FLAGS, run `truetile warm --arch ",
      arch_name(target.arch), stands_in ? " --ptx" : "", only, " --output ",
      shell_quoted(toolchain.path), "`");
}

// What was wrong with the kernel; empty if nothing.
std::string verdict_on(const runtime::Kernel& kernel, const std::string& key,
                       const std::function<std::string(runtime::Stream&)>& self_check,
                       const runtime::SideStream& side, runtime::Stream& caller) {
  constexpr const char* kRetry = " (`truetile cache --clear` tries it again)";
  std::string fatal;
  const auto check = [&] {
    runtime::CheckStream stream(side, caller);
    try {
      return self_check(stream);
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

Kernel::Admission try_kernel(const Kernel& kernel, Launches& caller, const Kernel* beside) {
  const runtime::Gpu& gpu = caller.stream().gpu();
  const runtime::Toolchain& toolchain = runtime::Toolchain::get();
  const Target& target = caller.target();
  const KernelSpec spec = kernel.spec();
  const runtime::Program program = kernel.program(target);
  const runtime::SideStream side;

  std::optional<runtime::Kernel> loaded;
  try {
    const auto image = toolchain.image_of(spec.name, program);
    if (!image) ask_for_warming(kernel, target, target.arch != gpu.arch);
    loaded.emplace(*image, target.code_arch(), spec.name, spec.threads, spec.shared_bytes);
    // A self-check also runs auxiliary kernels, the launchers and the CPU back end.
    const std::string key = text(runtime::cache_key(toolchain.version, program), "\n", gpu.name,
                                 "\ndriver ", runtime::driver_version(), "\nall sources ",
                                 runtime::sources_digest(), " ", runtime::host_sources_digest(),
                                 beside != nullptr ? "\nbeside " + beside->spec().name : "");
    const auto self_check = [&](runtime::Stream& stream) {
      Launches launches(stream, caller, kernel, *loaded);
      return kernel.check(launches, beside);
    };
    const std::string fault = verdict_on(*loaded, key, self_check, side, caller.stream());
    if (!fault.empty()) return {{}, text("it failed its self-check: ", fault)};
  } catch (const runtime::CompileError& error) {
    return {{}, text("it does not compile: ", error.what())};
  } catch (const runtime::DriverError& error) {
    if (!error.refuses_kernel()) throw;
    return {{}, text(loaded ? "it does not launch: " : "it does not load: ", error.what())};
  }
  return {loaded, {}};
}

}  // namespace

runtime::Program Kernel::program(const Target& target) const {
  const KernelSpec entry = spec();
  const bool ptx = target.ptx_arch != 0;
  const std::string arch =
      ptx ? text("compute_", target.ptx_arch) : text(arch_name(target.arch), traits.family.suffix);
  const std::string cluster =
      entry.cluster_size > 1 ? text("__cluster_dims__(", entry.cluster_size, ", 1, 1) ") : "";
  runtime::Program program = {
      .source =
          text("#include \"", entry.header, "\"\nusing namespace truetile::kernels;\n",
               gpu::kFieldSource, "extern \"C\" __global__ void __launch_bounds__(", entry.threads,
               ", ", entry.ctas_per_sm, ") ", cluster, entry.name, "(const __grid_constant__ ",
               entry.params, " params) {\n  ", entry.type, "::run(params);\n}\n"),
      .flags = {"--gpu-architecture=" + arch, "--std=c++20", "--device-as-default-execution-space",
                "--ptxas-options=--verbose"},
      .ptx = ptx};
  std::istringstream extra(environment("TRUETILE_NVRTC_FLAGS").value_or(""));
  for (std::string flag; extra >> flag;) program.flags.push_back(flag);
  return program;
}

Kernel::Admission Kernel::load_and_check(Launches& caller, const Kernel* beside) const {
  Admission admission = try_kernel(*this, caller, beside);
  if (!admission.loaded) {
    warn(text("kernel ", spec().name, " is disabled on ", caller.stream().gpu().name,
              " with NVRTC ", runtime::Toolchain::get().version, ", because ", admission.failure));
  }
  return admission;
}

// Different kernels are decided in parallel.
const Kernel::Admission& Kernel::admission(Launches& caller, const Kernel* beside) const {
  const runtime::Gpu* const gpu = &caller.stream().gpu();
  std::unique_lock listing(mutex_);
  const auto found = std::ranges::find_if(
      decisions_, [&](const Decision& each) { return each.gpu == gpu && each.beside == beside; });
  Decision& decision = found != decisions_.end() ? *found : decisions_.emplace_back(gpu, beside);
  listing.unlock();
  if (!decision.decided) {
    const std::scoped_lock lock(decision.deciding);
    if (!decision.decided)
      in_default_float_mode([&] { decision.admission = load_and_check(caller, beside); });
    decision.decided = true;
  }
  return decision.admission;
}

std::string Kernel::known_failure(const runtime::Gpu& gpu) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(decisions_, [&](const Decision& each) {
    return each.gpu->index == gpu.index && each.decided && !each.admission.loaded;
  });
  return found != decisions_.end() ? found->admission.failure : "";
}

}  // namespace truetile::dispatch
