#include "calls.hpp"

#include <string>
#include <utility>
#include <vector>

#include "truetile/errors.hpp"

namespace truetile::python {
namespace {

thread_local std::vector<std::string> pending_warnings;

nb::object python_class(const char* name) {
  return nb::module_::import_("truetile.errors").attr(name);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto raise = [](const char* name, const Error& error) {
    PyErr_SetString(python_class(name).ptr(), error.what());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    raise("InvalidArgument", error);
  } catch (const Unsupported& error) {
    raise("Unsupported", error);
  } catch (const Error& error) {
    raise("Error", error);
  }
}

}  // namespace

void install_error_handlers() {
  nb::register_exception_translator(translate);
  set_warning_handler([](const std::string& message) { pending_warnings.push_back(message); });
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
