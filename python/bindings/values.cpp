#include "values.hpp"

namespace truetile::python {
namespace {

bool is_number(nb::handle value, const char* kind) {
  if (PyBool_Check(value.ptr())) return false;
  return PyLong_Check(value.ptr()) ||
         nb::isinstance(value, nb::module_::import_("numbers").attr(kind));
}

}  // namespace

bool to_flag(const char* name, nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  const bool zero_or_one =
      PyLong_Check(value.ptr()) && (value.equal(nb::int_(0)) || value.equal(nb::int_(1)));
  if (!zero_or_one && !nb::isinstance(value, nb::module_::import_("numpy").attr("bool_"))) {
    refuse(name, "is {!r}; True and False are accepted", value);
  }
  return PyObject_IsTrue(value.ptr()) == 1;
}

std::optional<double> to_number(const char* name, nb::handle value, const char* accepted) {
  if (value.is_none()) return std::nullopt;
  double number = 0;
  if (!(PyFloat_Check(value.ptr()) || is_number(value, "Real")) || !nb::try_cast(value, number)) {
    refuse(name, "is {!r}; {} is accepted", value, accepted);
  }
  return number;
}

std::optional<std::int64_t> to_integer(const char* name, nb::handle value, const char* accepted) {
  if (value.is_none()) return std::nullopt;
  if (!is_number(value, "Integral")) refuse(name, "is {!r}; {} is accepted", value, accepted);
  return PyNumber_AsSsize_t(value.ptr(), nullptr);
}

std::optional<std::string> to_text(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!nb::isinstance<nb::str>(value)) refuse(name, "is {!r}; a string or None is accepted", value);
  return nb::borrow<nb::str>(value).c_str();
}

Window to_window(nb::handle value) {
  constexpr const char* kComplaint =
      "is {!r}; a pair (left, right), each an integer or None, is accepted";
  if (!(PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) || nb::len(value) != 2) {
    refuse("window", kComplaint, value);
  }
  const auto to_bound = [&](const nb::object& bound) -> std::int64_t {
    if (bound.is_none()) return Window::kUnbounded;
    if (!is_number(bound, "Integral")) refuse("window", kComplaint, value);
    return PyNumber_AsSsize_t(bound.ptr(), nullptr);  // saturates
  };
  return {to_bound(value[0]), to_bound(value[1])};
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
