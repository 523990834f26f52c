#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "module.hpp"

namespace truetile::python {
namespace {

std::optional<std::string> locate_nvrtc() {
  const nb::gil_scoped_acquire locked;
  return to_text("the path of NVRTC",
                 nb::module_::import_("truetile._dependencies").attr("locate_nvrtc")());
}

WarmReport warm_from_python(const std::vector<std::string>& archs,
                            const std::optional<std::string>& folder,
                            const std::vector<std::string>& operations,
                            const std::vector<std::string>& match, const std::string& kernels,
                            bool ptx, int jobs, nb::handle progress) {
  const WarmOptions options = {archs, folder, operations, match, parse_kernels(kernels, "kernels"),
                               ptx,   jobs};
  // Running Python also lets Ctrl-C through.
  const auto report = [&](std::size_t done, std::size_t total) {
    const nb::gil_scoped_acquire locked;
    progress(done, total);
  };
  return call([&] { return warm(options, report); });
}

void bind_cache(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<CacheContents>(module, "CacheContents")
      .def_ro("folder", &CacheContents::folder)
      .def_ro("warmed_by", &CacheContents::warmed_by)
      .def_ro("kernels", &CacheContents::kernels)
      .def_ro("verdicts", &CacheContents::verdicts)
      .def_ro("files", &CacheContents::files)
      .def_ro("bytes", &CacheContents::bytes)
      .def_ro("other_files", &CacheContents::other_files);
  nb::class_<WarmReport>(module, "WarmReport")
      .def_ro("folder", &WarmReport::folder)
      .def_ro("compiler", &WarmReport::compiler)
      .def_ro("compiled", &WarmReport::compiled)
      .def_ro("already_there", &WarmReport::already_there)
      .def_ro("failures", &WarmReport::failures);
  module.def("cache_contents", cache_contents, "folder"_a.none());
  module.def("clear_cache", clear_cache, "folder"_a.none());
  module.def("warm_operations", warm_operations);
  module.def("warm", warm_from_python, "archs"_a, "folder"_a.none(), "operations"_a, "match"_a,
             "kernels"_a, "ptx"_a, "jobs"_a, "progress"_a);
}

}  // namespace

void bind_system(nb::module_& module) {
  using namespace nb::literals;
  set_compiler_locator(locate_nvrtc);
  bind_cache(module);

  nb::class_<GpuInfo>(module, "GpuInfo")
      .def_ro("name", &GpuInfo::name)
      .def_ro("arch", &GpuInfo::arch)
      .def_ro("multiprocessors", &GpuInfo::multiprocessors)
      .def_ro("memory_bytes", &GpuInfo::memory_bytes)
      .def_ro("why_unsupported", &GpuInfo::why_unsupported)
      .def_ro("target", &GpuInfo::target)
      .def_ro("families", &GpuInfo::families)
      .def_ro("approvals", &GpuInfo::approvals);
  nb::class_<CompilerInfo>(module, "CompilerInfo")
      .def_ro("version", &CompilerInfo::version)
      .def_ro("path", &CompilerInfo::path)
      .def_ro("warmed", &CompilerInfo::warmed);
  nb::class_<ArchInfo>(module, "ArchInfo")
      .def_ro("target", &ArchInfo::target)
      .def_ro("families", &ArchInfo::families)
      .def_ro("kernels", &ArchInfo::kernels)
      .def_ro("exclusions", &ArchInfo::exclusions);
  module.def(
      "arch_info",
      [](const std::string& arch, const std::optional<std::string>& compiler) {
        return arch_info(arch, compiler);
      },
      "arch"_a, "compiler"_a.none());

  module.def("version", version);
  module.def("cache_directory", cache_directory);
  module.def("source_digest", source_digest);
  module.def("cpu_kernel", cpu_kernel);
  module.def(
      "kernel_names",
      [](const std::string& arch, const std::string& kernels) {
        return kernel_names(arch, parse_kernels(kernels, "kernels"));
      },
      "arch"_a, "kernels"_a = "auto");
  module.def(
      "gpu_kernel_names",
      [](int gpu, const std::string& kernels) {
        return call([&] { return gpu_kernel_names(gpu, parse_kernels(kernels, "kernels")); });
      },
      "gpu"_a, "kernels"_a = "auto");
  module.def(
      "gpu_families",
      [](int gpu, nb::handle settings) {
        const Settings chosen = to_settings(settings);
        return call([&] { return gpu_families(gpu, chosen); });
      },
      "gpu"_a, "settings"_a.none());
  module.def(
      "approve",
      [](int gpu, const std::string& job, bool approved) {
        call([&] { approve(gpu, job, approved); });
      },
      "gpu"_a, "job"_a, "approved"_a);
  module.def(
      "kernels_setting",
      [](nb::handle settings) -> std::string {
        constexpr std::array kNames = {"auto", "portable", "blackwell"};
        return kNames[static_cast<int>(to_settings(settings).kernels)];
      },
      "settings"_a.none());
  module.def("gpus", [] { return call(gpus); });
  module.def("driver_version", [] { return call(driver_version); });
  module.def("compiler", [] { return call(compiler); });
  module.def(
      "compile_kernel",
      [](const std::string& name, const std::string& arch) {
        return call([&] { return compile_kernel(name, arch); });
      },
      "name"_a, "arch"_a);
}

}  // namespace truetile::python
