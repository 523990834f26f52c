// From Python values to the fields of an operation, with errors that name the argument.
#pragma once

#include <cmath>
#include <variant>

#include "arrays.hpp"
#include "core/format.hpp"

namespace truetile::python {

inline bool is_integer(nb::handle value) {
  return PyLong_Check(value.ptr()) && !PyBool_Check(value.ptr());
}

inline bool is_real(nb::handle value) { return PyFloat_Check(value.ptr()) || is_integer(value); }

inline bool is_bound(nb::handle value) { return value.is_none() || is_integer(value); }

inline bool is_window(nb::handle value) {
  return (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) && nb::len(value) == 2 &&
         is_bound(value[0]) && is_bound(value[1]);
}

// The slow path, for tensors and NumPy's values: `function` is one of truetile._values.
inline nb::object converted(const char* function, const char* name, nb::handle value) {
  return nb::module_::import_("truetile._values").attr(function)(name, value);
}

inline std::int64_t saturated(nb::handle integer) {
  return PyNumber_AsSsize_t(integer.ptr(), nullptr);
}

inline std::optional<double> to_number(const char* name, nb::handle value, const char* accepted) {
  if (value.is_none()) return std::nullopt;
  const nb::object plain = is_real(value) ? nb::borrow(value) : converted("to_scalar", name, value);
  double number = 0;
  if (!is_real(plain) || !nb::try_cast(plain, number)) {
    refuse(name, "is {!r}; {} is accepted", value, accepted);
  }
  return number;
}

// Saturates.
inline std::optional<std::int64_t> to_integer(const char* name, nb::handle value,
                                              const char* accepted) {
  if (value.is_none()) return std::nullopt;
  if (is_integer(value)) return saturated(value);
  const nb::object plain = converted("to_scalar", name, value);
  if (!is_integer(plain)) refuse(name, "is {!r}; {} is accepted", value, accepted);
  return saturated(plain);
}

// What is no string gets the library's own refusal, which lists the names.
inline nb::str to_choice(nb::handle value) {
  return nb::isinstance<nb::str>(value) ? nb::borrow<nb::str>(value) : nb::repr(value);
}

// Flags, numbers and bounds may also be NumPy's scalars, or tensors of one element.
inline bool to_flag(const char* name, nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  return converted("to_flag", name, value).is(nb::handle(Py_True));
}

inline Window to_window(nb::handle value) {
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

inline DType to_dtype(const char* name, nb::handle value) {
  for (const DType known : {DType::float16, DType::bfloat16, DType::float32}) {
    if (names_dtype(value, known)) return known;
  }
  refuse(name, "is {!r}; float16, bfloat16 and float32 are accepted", value);
}

inline Format to_format(nb::handle value) { return parse_format(to_choice(value).c_str()); }

// One overload for each type of field. kSpelling gives that type's name in _core.FIELDS.
class Reader {
 public:
  using Field = ops::Field;

  explicit Reader(Arrays& arrays) : arrays_(arrays) {}

  void read(TensorView& view, const Field& field, nb::handle value) {
    view = arrays_.view(field.name, value, field.dtypes, field.role != ops::Role::input);
  }

  void read(std::optional<TensorView>& view, const Field& field, nb::handle value) {
    if (!value.is_none()) read(view.emplace(), field, value);
  }

  void read(ops::TensorList& list, const Field& field, nb::handle value) {
    for (const nb::handle array : nb::cast<nb::tuple>(value)) {
      const std::string name = ops::TensorList::name_of(field.name, list.size());
      list.add(field.name, arrays_.view(name.c_str(), array, field.dtypes));
    }
  }

  // `value` is a truetile._formats.Parts.
  void read(BlockScaled& tensor, const Field& field, nb::handle value) {
    enum : std::uint8_t { kData, kScales, kFormat, kSwizzled, kGlobalScale };
    const auto parts = nb::cast<nb::tuple>(value);
    const Format format = tensor.format = to_format(parts[int{kFormat}]);
    tensor.swizzled = to_flag("swizzled", parts[int{kSwizzled}]);
    const bool may_be_repacked = tensor.swizzled && kernels::can_repack(format);
    const std::array data_dtypes = {data_dtype_of(format), DType::uint8, DType::int32};
    read(tensor.data, {field.parts->data, std::span(data_dtypes).first(may_be_repacked ? 3 : 2)},
         parts[int{kData}]);
    const std::array scales_dtypes = {scales_dtype_of(format), DType::uint8};
    read(tensor.scales,
         {field.parts->scales, std::span(scales_dtypes).first(has_float_scales(format) ? 1 : 2)},
         parts[int{kScales}]);
    read(tensor.global_scale, {field.parts->global_scale, ops::kFloat32}, parts[int{kGlobalScale}]);
  }

  // `value` is a truetile._mask_parts.MaskParts, or None.
  void read(std::optional<Mask>& mask, const Field& field, nb::handle value) {
    enum : std::uint8_t { kElements, kKeyBlocks, kQueryBlocks, kKeys };
    if (value.is_none()) return;
    const auto parts = nb::cast<nb::tuple>(value);
    const auto view = [&](int part) { return arrays_.view(field.name, parts[part], field.dtypes); };
    mask = {view(kElements), view(kKeyBlocks), view(kQueryBlocks),
            to_integer("keys", parts[int{kKeys}], "an integer").value_or(0)};
  }

  void read(std::variant<BlockScaled, TensorView>& operand, const Field& field, nb::handle value) {
    if (nb::isinstance<nb::tuple>(value)) {
      read(operand.emplace<BlockScaled>(), field, value);
    } else {
      read(operand.emplace<TensorView>(), field, value);
    }
  }

  void read(CacheScale& scale, const Field& field, nb::handle value) {
    if (value.is_none()) return;
    if (!PyFloat_Check(value.ptr()) && arrays_.is_array(value)) {
      return read(scale.emplace<TensorView>(), field, value);
    }
    constexpr const char* kAccepted = "a float, an array like the cache, or None";
    const double number = to_number(field.name, value, kAccepted).value_or(1);
    const auto rounded = static_cast<float>(number);
    if (rounded != number && (rounded == 0 || std::isinf(rounded))) {
      refuse(field.name, "is {!r}; a positive, finite float32 is accepted", value);
    }
    scale = rounded;
  }

  void read(std::optional<std::variant<float, TensorView>>& scale, const Field& field,
            nb::handle value) {
    if (value.is_none()) return;
    if (arrays_.is_array(value)) return read(scale.emplace().emplace<TensorView>(), field, value);
    constexpr const char* kAccepted = "a float, one float32 in an array like x, or None";
    scale = static_cast<float>(to_number(field.name, value, kAccepted).value_or(1));
  }

  void read(ops::Multiplier alpha, const Field& field, nb::handle value) {
    if (value.is_none()) return;
    if (arrays_.is_array(value)) return read(alpha.value.emplace<TensorView>(), field, value);
    constexpr const char* kAccepted = "a float, one float32 in an array like b's, or None";
    const double number = to_number(field.name, value, kAccepted).value_or(1);
    if (number != 0 && static_cast<float>(number) == 0) {
      refuse(field.name, "is {!r}; as a float32 it would be 0", value);
    }
    alpha.value = static_cast<float>(number);
  }

  void read(std::optional<std::variant<std::int64_t, TensorView>>& lengths, const Field& field,
            nb::handle value) {
    if (arrays_.is_array(value)) {
      const TensorView view = arrays_.view(field.name, value, field.dtypes);
      lengths = view;
      if (view.rank > 0) return;
    }
    lengths = to_integer(field.name, value, "an integer, an array like q, or None");
  }

  void read(std::optional<DType>& dtype, const Field& field, nb::handle value) {
    if (value.is_none()) return;
    dtype = to_dtype(field.name, value);
    out_dtype_ = value;
  }

  void read(ops::Result& result, nb::handle value) {
    if (value.is_none() && (result.field.role == ops::Role::out || !result.wanted)) return;
    read(result.view.emplace(), result.field, value);
    if (out_dtype_.is_valid() && !names_dtype(out_dtype_, result.view->dtype)) {
      refuse("out", "has dtype {}; it must be {}, like out_dtype", value.attr("dtype"), out_dtype_);
    }
  }

  static void read(bool& flag, const Field& field, nb::handle value) {
    flag = to_flag(field.name, value);
  }

  static void read(double& number, const Field& field, nb::handle value) {
    number = to_number(field.name, value, "a float").value_or(number);
  }

  static void read(std::optional<double>& number, const Field& field, nb::handle value) {
    number = to_number(field.name, value,
                       field.accepted != nullptr ? field.accepted : "a float or None");
  }

  static void read(std::optional<std::int64_t>& integer, const Field& field, nb::handle value) {
    integer = to_integer(field.name, value, "an integer or None");
  }

  static void read(std::optional<std::string>& text, const Field& field, nb::handle value) {
    text = to_text(field.name, value);
  }

  static void read(Window& window, const Field&, nb::handle value) { window = to_window(value); }

  static void read(DType& dtype, const Field& field, nb::handle value) {
    dtype = to_dtype(field.name, value);
  }

  static void read(Format& format, const Field&, nb::handle value) { format = to_format(value); }

  static void read(Rounding& rounding, const Field&, nb::handle value) {
    rounding = parse_rounding(to_choice(value).c_str());
  }

  static void read(std::optional<Format>& format, const Field& field, nb::handle value) {
    if (!value.is_none()) format = parse_format(to_choice(value).c_str(), field.name);
  }

  static void read(Activation& activation, const Field&, nb::handle value) {
    activation = parse_activation(to_choice(value).c_str());
  }

  static void read(kernels::RowLayout& layout, const Field&, nb::handle value) {
    layout = ops::parse_padded_layout(to_choice(value).c_str());
  }

 private:
  Arrays& arrays_;
  nb::handle out_dtype_;  // which a later `out` must have
};

// clang-format off
template <class Member> constexpr const char* kSpelling = nullptr;
template <> inline constexpr const char* kSpelling<TensorView> = "Tensor";
template <> inline constexpr const char* kSpelling<std::optional<TensorView>> = "Tensor?";
template <> inline constexpr const char* kSpelling<ops::TensorList> = "Tensor[]";
template <> inline constexpr const char* kSpelling<BlockScaled> = "Parts";
template <> inline constexpr const char* kSpelling<std::variant<BlockScaled, TensorView>> = "Tensor|Parts";
template <> inline constexpr const char* kSpelling<std::optional<Mask>> = "Mask?";
template <> inline constexpr const char* kSpelling<CacheScale> = "Tensor|float";
template <> inline constexpr const char* kSpelling<std::optional<std::variant<float, TensorView>>> = "Tensor|float";
template <> inline constexpr const char* kSpelling<ops::Multiplier> = "Tensor|float";
template <> inline constexpr const char* kSpelling<decltype(KvCacheInputs::cache_seqlens)> = "Tensor|int";
template <> inline constexpr const char* kSpelling<bool> = "bool";
template <> inline constexpr const char* kSpelling<double> = "float";
template <> inline constexpr const char* kSpelling<std::optional<double>> = "float";
template <> inline constexpr const char* kSpelling<std::optional<std::int64_t>> = "int";
template <> inline constexpr const char* kSpelling<std::optional<std::string>> = "str?";
template <> inline constexpr const char* kSpelling<Window> = "window";
template <> inline constexpr const char* kSpelling<DType> = "dtype";
template <> inline constexpr const char* kSpelling<std::optional<DType>> = "dtype";
template <> inline constexpr const char* kSpelling<Format> = "str";
template <> inline constexpr const char* kSpelling<Rounding> = "str";
template <> inline constexpr const char* kSpelling<std::optional<Format>> = "format?";
template <> inline constexpr const char* kSpelling<Activation> = "str";
template <> inline constexpr const char* kSpelling<kernels::RowLayout> = "str";
// clang-format on

}  // namespace truetile::python
