// Calling the library from Python.
#pragma once

#include <nanobind/nanobind.h>

#include <type_traits>

namespace truetile::python {

namespace nb = nanobind;

// Routes the library's errors and warnings to those of truetile.errors.
void install_error_handlers();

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

void bind_attention(nb::module_& module);
void bind_block_scaled(nb::module_& module);
void bind_kvcache(nb::module_& module);
void bind_merge(nb::module_& module);
void bind_mla(nb::module_& module);
void bind_paged(nb::module_& module);
void bind_scaled_mm(nb::module_& module);
void bind_system(nb::module_& module);

}  // namespace truetile::python
