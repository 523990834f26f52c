#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "calls.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

Settings change_settings(nb::handle base, nb::handle two_cta, nb::handle kernels) {
  Settings settings = to_settings(base);
  if (const auto value = to_text("two_cta", two_cta))
    settings.two_cta = parse_two_cta(*value, "two_cta");
  if (const auto value = to_text("kernels", kernels))
    settings.kernels = parse_kernels(*value, "kernels");
  return settings;
}

template <std::vector<KernelChoice> Plan::* kChoices>
nb::dict reasons_by_kernel(const Plan& plan) {
  nb::dict reasons;
  for (const auto& [kernel, reason] : plan.*kChoices) reasons[kernel.c_str()] = reason;
  return reasons;
}

void bind_planning(nb::module_& module) {
  using namespace nb::literals;
  const nb::class_<Settings> opaque(module, "Settings");
  module.def("change_settings", change_settings, "base"_a.none(), "two_cta"_a.none(),
             "kernels"_a.none());

  nb::class_<Plan>(module, "Plan", "What would serve a call, and why.")
      .def_ro("problem", &Plan::problem)
      .def_ro("target", &Plan::target)
      .def_ro("kernel", &Plan::kernel)
      .def_ro("reason", &Plan::reason)
      .def_ro("two_cta", &Plan::two_cta)
      .def_prop_ro("passed_over", reasons_by_kernel<&Plan::passed_over>)
      .def_prop_ro("helpers", reasons_by_kernel<&Plan::helpers>)
      .def("__repr__", [](const Plan& plan) { return to_string(plan); });
  nb::class_<Cost>(module, "Cost").def_ro("flops", &Cost::flops).def_ro("bytes", &Cost::bytes);
}

}  // namespace
}  // namespace truetile::python

NB_MODULE(_core, module) {
  using namespace truetile::python;
  // An autograd graph holds its Settings, and torch may never free one that is alive at exit.
  nanobind::set_leak_warnings(false);
  install_error_handlers();
  module.def("to_flag", to_flag, nanobind::arg("name"), nanobind::arg("value").none());
  bind_planning(module);
  bind_attention(module);
  bind_paged(module);
  bind_kvcache(module);
  bind_mla(module);
  bind_merge(module);
  bind_block_scaled(module);
  bind_scaled_mm(module);
  bind_system(module);
}
