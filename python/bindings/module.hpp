// What the parts of the module share.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <type_traits>

#include "truetile/truetile.hpp"

namespace truetile::python {

namespace nb = nanobind;

// `complaint` is a Python format string.
template <class... Values>
[[noreturn]] void refuse(const char* name, const char* complaint, const Values&... values) {
  throw InvalidArgument(std::string(name) + " " + nb::str(complaint).format(values...).c_str());
}

std::optional<std::string> to_text(const char* name, nb::handle value);

// None stands for the environment's settings.
Settings to_settings(nb::handle value);

// Raises the class of truetile.errors that has the same name.
void raise_in_python(const Error& error);

// Issues the warnings that this thread has collected.
void issue_warnings();

// Runs without the GIL. Besides letting other threads work, that is what allows the library to call
// back into Python while it holds a lock.
template <class Function>
auto call(Function function) {
  const auto unlocked = [&] {
    const nb::gil_scoped_release released;
    return function();
  };
  try {
    if constexpr (std::is_void_v<decltype(function())>) {
      unlocked();
      issue_warnings();
    } else {
      auto result = unlocked();
      issue_warnings();
      return result;
    }
  } catch (...) {
    issue_warnings();
    throw;
  }
}

void bind_operations(nb::module_& module);
void bind_system(nb::module_& module);

}  // namespace truetile::python
