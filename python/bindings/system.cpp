#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "calls.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

std::optional<std::string> locate_nvrtc() {
  const nb::gil_scoped_acquire locked;
  return to_text("the path of NVRTC", nb::module_::import_("truetile._nvrtc").attr("locate")());
}

}  // namespace

void bind_system(nb::module_& module) {
  using namespace nb::literals;
  set_compiler_locator(locate_nvrtc);

  nb::class_<GpuInfo>(module, "GpuInfo")
      .def_ro("name", &GpuInfo::name)
      .def_ro("arch", &GpuInfo::arch)
      .def_ro("multiprocessors", &GpuInfo::multiprocessors)
      .def_ro("memory_bytes", &GpuInfo::memory_bytes)
      .def_ro("why_unsupported", &GpuInfo::why_unsupported)
      .def_ro("planned_arch", &GpuInfo::planned_arch)
      .def_ro("target", &GpuInfo::target)
      .def_ro("families", &GpuInfo::families);
  nb::class_<CompilerInfo>(module, "CompilerInfo")
      .def_ro("version", &CompilerInfo::version)
      .def_ro("path", &CompilerInfo::path);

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
      "is_portable",
      [](nb::handle settings) { return to_settings(settings).kernels == Kernels::portable; },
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
