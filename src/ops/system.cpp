#include "truetile/system.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "cpu/block_kernels.hpp"
#include "cuda/admission.hpp"
#include "plan/catalogue.hpp"
#include "runtime/compiler.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"

namespace truetile {

std::string version() { return TRUETILE_VERSION; }

std::vector<GpuInfo> gpus() {
  std::vector<GpuInfo> found;
  for (int index = 0; index < runtime::Gpu::count(); ++index) {
    const runtime::Gpu& gpu = runtime::Gpu::at(index);
    GpuInfo& info = found.emplace_back(GpuInfo{
        gpu.name(), plan::arch_name(gpu.arch()), gpu.multiprocessors(), gpu.memory_bytes(), {}});
    try {
      const Settings settings = Settings::from_environment();
      std::string_view objection = plan::objection({plan::kSm90}, {gpu.arch()}, settings);
      if (objection.empty())
        objection = plan::objection({plan::kSm90}, cuda::target_of(gpu), settings);
      if (!objection.empty())
        info.why_unsupported = text("the sm90 family cannot run: ", objection);
    } catch (const Unsupported& error) {
      info.why_unsupported = error.what();
    }
  }
  return found;
}

std::string driver_version() { return runtime::driver_version(); }

CompilerInfo compiler() {
  const runtime::Compiler& nvrtc = runtime::Compiler::get();
  return {nvrtc.version(), nvrtc.path()};
}

void set_compiler_locator(std::function<std::optional<std::string>()> locate) {
  runtime::Compiler::set_locator(std::move(locate));
}

std::string cache_directory() { return runtime::DiskCache::shared().directory().string(); }

std::string source_digest() { return runtime::sources_digest(); }

std::string cpu_kernel() { return cpu::kernel_name(); }

std::vector<std::string> kernel_names(const std::string& arch) {
  std::vector<std::string> names;
  for (const plan::KernelSpec& spec : plan::all_kernels(plan::parse_arch(arch))) {
    names.push_back(spec.name);
  }
  return names;
}

std::string compile_kernel(const std::string& name, const std::string& arch) {
  const int number = plan::parse_arch(arch);
  const std::vector<plan::KernelSpec> specs = plan::all_kernels(number);
  const auto spec = std::ranges::find(specs, name, &plan::KernelSpec::name);
  if (spec == specs.end()) {
    fail("name is '", name, "'; one of kernel_names('", arch, "') is accepted");
  }
  return runtime::Compiler::get().compile(cuda::program_of(*spec, number)).log;
}

}  // namespace truetile
