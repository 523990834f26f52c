#include "module.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <utility>
#include <vector>

namespace truetile::python {
namespace {

thread_local std::vector<std::string> pending_warnings;

nb::object python_class(const char* name) {
  return nb::module_::import_("truetile.errors").attr(name);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise_in_python(error);
  }
}

Settings change_settings(nb::handle base, nb::handle two_cta, nb::handle kernels,
                         std::optional<int> sm_margin, std::optional<bool> batch_invariant) {
  Settings settings = to_settings(base);
  if (const auto value = to_text("two_cta", two_cta))
    settings.two_cta = parse_two_cta(*value, "two_cta");
  if (const auto value = to_text("kernels", kernels))
    settings.kernels = parse_kernels(*value, "kernels");
  settings.sm_margin = sm_margin.value_or(settings.sm_margin);
  settings.batch_invariant = batch_invariant.value_or(settings.batch_invariant);
  return settings;
}

template <std::vector<KernelChoice> Plan::* kChoices>
nb::typed<nb::dict, nb::str, nb::str> reasons_by_kernel(const Plan& plan) {
  nb::dict reasons;
  for (const auto& [kernel, reason] : plan.*kChoices) reasons[kernel.c_str()] = reason;
  return reasons;
}

void bind_planning(nb::module_& module) {
  using namespace nb::literals;
  const nb::class_<Settings> opaque(module, "Settings");
  module.def("change_settings", change_settings, "base"_a.none(), "two_cta"_a.none(),
             "kernels"_a.none(), "sm_margin"_a.none(), "batch_invariant"_a.none());

  nb::class_<Plan>(module, "Plan", "What would serve a call, and why.")
      .def_ro("problem", &Plan::problem)
      .def_ro("target", &Plan::target)
      .def_ro("kernel", &Plan::kernel)
      .def_ro("reason", &Plan::reason)
      .def_ro("two_cta", &Plan::two_cta)
      .def_ro("scratch_bytes", &Plan::scratch_bytes)
      .def_prop_ro("passed_over", reasons_by_kernel<&Plan::passed_over>)
      .def_prop_ro("helpers", reasons_by_kernel<&Plan::helpers>)
      .def("__repr__", [](const Plan& plan) { return to_string(plan); });
  nb::class_<Cost>(module, "Cost").def_ro("flops", &Cost::flops).def_ro("bytes", &Cost::bytes);
}

}  // namespace

std::optional<std::string> to_text(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::str>(value)) refuse(name, "is {!r}; a string or None is accepted", value);
  return nb::borrow<nb::str>(value).c_str();
}

Settings to_settings(nb::handle value) {
  return value.is_none() ? Settings::from_environment() : nb::cast<Settings>(value);
}

void raise_in_python(const Error& error) {
  const char* name = "Error";
  if (dynamic_cast<const InvalidArgument*>(&error) != nullptr) name = "InvalidArgument";
  if (dynamic_cast<const Unsupported*>(&error) != nullptr) name = "Unsupported";
  PyErr_SetString(python_class(name).ptr(), error.what());
}

void issue_warnings() {
  constexpr int kCallerOfPublicFunction = 2;
  for (const std::string& message : std::exchange(pending_warnings, {})) {
    if (PyErr_WarnEx(python_class("KernelWarning").ptr(), message.c_str(),
                     kCallerOfPublicFunction) != 0) {
      throw nb::python_error();
    }
  }
}

}  // namespace truetile::python

NB_MODULE(_core, module) {
  using namespace truetile::python;
  // An autograd graph holds its Settings, and torch may never free one that is alive at exit.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(translate);
  truetile::set_warning_handler(
      [](const std::string& message) { pending_warnings.push_back(message); });
  bind_planning(module);
  bind_operations(module);
  bind_system(module);
}
