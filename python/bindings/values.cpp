#include "values.hpp"

namespace truetile::python {
namespace {

bool is_integer(nb::handle value) {
  return PyLong_Check(value.ptr()) && !PyBool_Check(value.ptr());
}

bool is_real(nb::handle value) { return PyFloat_Check(value.ptr()) || is_integer(value); }

bool is_bound(nb::handle value) { return value.is_none() || is_integer(value); }

bool is_window(nb::handle value) {
  return (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) && nb::len(value) == 2 &&
         is_bound(value[0]) && is_bound(value[1]);
}

// The slow path, for tensors and NumPy's values: `function` is one of truetile._values.
nb::object converted(const char* function, const char* name, nb::handle value) {
  return nb::module_::import_("truetile._values").attr(function)(name, value);
}

std::int64_t saturated(nb::handle integer) { return PyNumber_AsSsize_t(integer.ptr(), nullptr); }

}  // namespace

bool to_flag(const char* name, nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  return converted("to_flag", name, value).is(nb::handle(Py_True));
}

std::optional<double> to_number(const char* name, nb::handle value, const char* accepted) {
  if (value.is_none()) return std::nullopt;
  const nb::object plain = is_real(value) ? nb::borrow(value) : converted("to_scalar", name, value);
  double number = 0;
  if (!is_real(plain) || !nb::try_cast(plain, number)) {
    refuse(name, "is {!r}; {} is accepted", value, accepted);
  }
  return number;
}

std::optional<std::int64_t> to_integer(const char* name, nb::handle value, const char* accepted) {
  if (value.is_none()) return std::nullopt;
  if (is_integer(value)) return saturated(value);
  const nb::object plain = converted("to_scalar", name, value);
  if (!is_integer(plain)) refuse(name, "is {!r}; {} is accepted", value, accepted);
  return saturated(plain);
}

std::optional<std::string> to_text(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::str>(value)) refuse(name, "is {!r}; a string or None is accepted", value);
  return nb::borrow<nb::str>(value).c_str();
}

Window to_window(nb::handle value) {
  nb::object pair = nb::borrow(value);
  if (!is_window(pair)) {
    pair = converted("to_bounds", "window", value);
    if (!is_window(pair)) {
      refuse("window", "is {!r}; a pair (left, right), each an integer or None, is accepted",
             value);
    }
  }
  const auto to_bound = [](const nb::object& bound) {
    return bound.is_none() ? Window::kUnbounded : saturated(bound);
  };
  return {to_bound(pair[0]), to_bound(pair[1])};
}

bool names_dtype(nb::handle value, DType dtype) {
  constexpr std::string_view kTorch = "torch.";
  const nb::object label = value.is_type() ? value.attr("__name__") : nb::borrow(value);
  const nb::str text(nb::handle{label});
  const std::string_view name = text.c_str();
  return name.substr(name.starts_with(kTorch) ? kTorch.size() : 0) == name_of(dtype);
}

DType to_dtype(const char* name, nb::handle value) {
  for (const DType known : {DType::float16, DType::bfloat16, DType::float32}) {
    if (names_dtype(value, known)) return known;
  }
  refuse(name, "is {!r}; float16, bfloat16 and float32 are accepted", value);
}

Settings to_settings(nb::handle value) {
  return value.is_none() ? Settings::from_environment() : nb::cast<Settings>(value);
}

}  // namespace truetile::python
