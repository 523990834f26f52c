#include "truetile/system.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "cpu/block_kernels.hpp"
#include "dispatch/kernel.hpp"
#include "runtime/compiler.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"
#include "runtime/toolchain.hpp"

namespace truetile {

namespace {

std::string_view why_unused(const dispatch::Traits& kernel, const dispatch::Target& target,
                            const Settings& settings) {
  const std::string_view barred = dispatch::objection(kernel, target, settings);
  return barred.empty() ? dispatch::reservation(kernel, target, settings) : barred;
}

std::vector<std::string> families_of(const dispatch::Target& target, const Settings& settings) {
  std::vector<std::string> families;
  for (const dispatch::Family* family : dispatch::kFamilies) {
    if (!family->is_library && why_unused({*family}, target, settings).empty())
      families.emplace_back(family->name);
  }
  return families;
}

std::vector<std::string> names_of_kernels(const dispatch::Target& target, Kernels kernels) {
  std::vector<std::string> names;
  for (const auto* kernel : dispatch::all_kernels(target, {.kernels = kernels}))
    names.push_back(kernel->spec().name);
  return names;
}

dispatch::Target target_at(int gpu) {
  if (gpu < 0 || gpu >= runtime::Gpu::count()) {
    fail("gpu is ", gpu, "; an index into gpus() is accepted");
  }
  return dispatch::target_of(runtime::Gpu::at(gpu));
}

}  // namespace

std::string version() { return TRUETILE_VERSION; }

std::vector<GpuInfo> gpus() {
  std::vector<GpuInfo> found;
  for (int index = 0; index < runtime::Gpu::count(); ++index) {
    const runtime::Gpu& gpu = runtime::Gpu::at(index);
    GpuInfo& info = found.emplace_back(
        GpuInfo{gpu.name, dispatch::arch_name(gpu.arch), gpu.sms, gpu.memory_bytes});
    try {
      const dispatch::Target target = dispatch::target_of(gpu);
      info.target = dispatch::describe(target);
      info.families = families_of(target, Settings::from_environment());
      if (dispatch::objection({dispatch::kSm100}, target, {}).empty()) {
        for (std::size_t job = 0; job < target.approvals.size(); ++job)
          info.approvals.emplace(dispatch::kJobNames[job], target.approvals[job]);
      }
    } catch (const Unsupported& error) {
      info.why_unsupported = error.what();
    }
  }
  return found;
}

std::string driver_version() { return runtime::driver_version(); }

CompilerInfo compiler() {
  const runtime::Toolchain& toolchain = runtime::Toolchain::get();
  dispatch::require_compiler(toolchain.version, toolchain.path);
  return {toolchain.version, toolchain.path, toolchain.warmed};
}

ArchInfo arch_info(const std::string& arch, const std::optional<std::string>& compiler,
                   const Settings& settings) {
  const dispatch::Target target = dispatch::imagined_target({arch, compiler}, nullptr);
  ArchInfo info = {.target = dispatch::describe(target),
                   .families = families_of(target, settings),
                   .kernels = static_cast<int>(dispatch::all_kernels(target, settings).size())};
  for (const dispatch::Family* family : dispatch::kFamilies) {
    if (family->is_library || (family->needs_approval && target.arch < family->archs[0])) continue;
    const std::string_view whole = why_unused({*family}, target, settings);
    const std::string_view pairs = why_unused({*family, true}, target, settings);
    if (!whole.empty()) {
      info.exclusions.push_back(text(family->name, ": ", whole));
    } else if (family->has_two_cta && !pairs.empty()) {
      info.exclusions.push_back(text(family->name, " with two_cta: ", pairs));
    }
  }
  return info;
}

void set_compiler_locator(std::function<std::optional<std::string>()> locate) {
  runtime::Compiler::set_locator(std::move(locate));
}

std::string source_digest() { return runtime::sources_digest(); }

std::string cpu_kernel() { return cpu::kernel_name(); }

std::vector<std::string> kernel_names(const std::string& arch, Kernels kernels) {
  return names_of_kernels({dispatch::parse_arch(arch)}, kernels);
}

std::vector<std::string> gpu_kernel_names(int gpu, Kernels kernels) {
  return names_of_kernels(target_at(gpu), kernels);
}

std::vector<std::string> gpu_families(int gpu, const Settings& settings) {
  return families_of(target_at(gpu), settings);
}

void approve(int gpu, const std::string& job, bool approved) {
  const auto* const found = std::ranges::find(dispatch::kJobNames, job);
  if (found == dispatch::kJobNames.end() || !dispatch::kSm100.runs_on(target_at(gpu).arch))
    fail("job is '", job, "'; a key of that GPU's approvals is accepted");
  dispatch::record_approval(runtime::Gpu::at(gpu),
                            static_cast<dispatch::Job>(found - dispatch::kJobNames.begin()),
                            approved);
}

std::string compile_kernel(const std::string& name, const std::string& arch) {
  const int number = dispatch::parse_arch(arch);
  const auto kernels = dispatch::all_kernels({number});
  const auto kernel =
      std::ranges::find(kernels, name, [](const auto* each) { return each->spec().name; });
  if (kernel == kernels.end()) {
    fail("name is '", name, "'; one of kernel_names('", arch, "') is accepted");
  }
  const runtime::Compiler& nvrtc = runtime::Compiler::get();
  dispatch::require_compiler(nvrtc.version(), nvrtc.path());
  const int ptx_arch = dispatch::choose_ptx_arch(number, nvrtc.architectures());
  const runtime::Program program = (*kernel)->program({.arch = number, .ptx_arch = ptx_arch});
  return runtime::DiskCache::shared().get_or_make(name + ".log",
                                                  runtime::cache_key(nvrtc.version(), program),
                                                  [&] { return nvrtc.compile(program).log; });
}

}  // namespace truetile
