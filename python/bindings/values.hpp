// Python values as options, with errors that name the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "truetile/truetile.hpp"

namespace truetile::python {

namespace nb = nanobind;

// `complaint` is a Python format string.
template <class... Values>
[[noreturn]] void refuse(const char* name, const char* complaint, const Values&... values) {
  throw InvalidArgument(std::string(name) + " " + nb::str(complaint).format(values...).c_str());
}

// Flags, numbers and bounds may also be NumPy's scalars, or tensors of one element.
bool to_flag(const char* name, nb::handle value);
std::optional<double> to_number(const char* name, nb::handle value,
                                const char* accepted = "a float or None");
std::optional<std::int64_t> to_integer(const char* name, nb::handle value,  // saturates
                                       const char* accepted = "an integer or None");
std::optional<std::string> to_text(const char* name, nb::handle value);
Window to_window(nb::handle value);

// A dtype is given by its name, as a dtype of torch or NumPy, or as a scalar type of NumPy.
bool names_dtype(nb::handle value, DType dtype);
DType to_dtype(const char* name, nb::handle value);

// None stands for the environment's settings.
Settings to_settings(nb::handle value);

}  // namespace truetile::python
