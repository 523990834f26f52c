#include "block_scaled.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "calls.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

// What is no string gets the library's own refusal, which lists the names.
template <auto kParse>
auto to_choice(nb::handle value) {
  return kParse(
      (nb::isinstance<nb::str>(value) ? nb::borrow<nb::str>(value) : nb::repr(value)).c_str());
}

nb::tuple shape(nb::handle kind, const nb::tuple& parts) {
  Arrays arrays(kind, parts[0]);
  return nb::tuple(nb::cast(value_shape(view_block_scaled(arrays, parts))));
}

nb::tuple own_dtypes(nb::handle name) {
  const Format format = to_choice<parse_format>(name);
  return nb::make_tuple(name_of(data_dtype_of(format)), name_of(scales_dtype_of(format)));
}

nb::tuple to_parts(nb::handle kind, nb::handle x, nb::handle format_name, nb::handle rounding_name,
                   nb::handle is_swizzled, nb::handle settings) {
  Arrays arrays(kind, x);
  const TensorView values = arrays.input("x", x);
  const Format format = to_choice<parse_format>(format_name);
  const Rounding rounding = to_choice<parse_rounding>(rounding_name);
  const bool swizzled = to_flag("swizzled", is_swizzled);
  const BlockScaledStorage storage =
      storage_for(std::span(values.shape).first(values.rank), format, swizzled);
  const Fresh data = arrays.fresh("data", storage.data_shape, storage.data_dtype);
  const Fresh scales = arrays.fresh("scales", storage.scales_shape, storage.scales_dtype);
  BlockScaled out = {data.view, scales.view, format, swizzled};
  Fresh global_scale = {nb::none()};
  if (storage.needs_global_scale) {
    global_scale = arrays.fresh("global_scale", {}, DType::float32);
    out.global_scale = global_scale.view;
  }
  const Execution execution = arrays.execution(values.device, to_settings(settings));
  call([&] { quantize(values, out, rounding, execution); });
  return nb::make_tuple(data.array, scales.array, format_name, swizzled, global_scale.array);
}

nb::object to_values(nb::handle kind, const nb::tuple& parts, nb::handle dtype,
                     nb::handle settings) {
  Arrays arrays(kind, parts[0]);
  const BlockScaled tensor = view_block_scaled(arrays, parts);
  const Fresh out = arrays.fresh("out", value_shape(tensor), to_dtype("dtype", dtype));
  const Execution execution = arrays.execution(tensor.data.device, to_settings(settings));
  call([&] { dequantize(tensor, out.view, execution); });
  return out.array;
}

nb::object to_other_layout(nb::handle kind, const nb::tuple& parts, nb::handle settings) {
  Arrays arrays(kind, parts[0]);
  const BlockScaled tensor = view_block_scaled(arrays, parts);
  const BlockScaledStorage storage =
      storage_for(value_shape(tensor), tensor.format, !tensor.swizzled);
  const Fresh out = arrays.fresh("out", storage.scales_shape, tensor.scales.dtype);
  const Execution execution = arrays.execution(tensor.data.device, to_settings(settings));
  call([&] { convert_scales(tensor, out.view, execution); });
  return out.array;
}

}  // namespace

BlockScaled view_block_scaled(Arrays& arrays, const nb::tuple& parts, PartNames names) {
  const Format format = to_choice<parse_format>(parts[2]);
  return {arrays.input(names.data, parts[0], std::array{data_dtype_of(format), DType::uint8}),
          arrays.input(names.scales, parts[1], std::array{scales_dtype_of(format), DType::uint8}),
          format, to_flag("swizzled", parts[3]),
          arrays.optional_input(names.global_scale, parts[4], kFloat32)};
}

void bind_block_scaled(nb::module_& module) {
  using namespace nb::literals;
  def_operation(module, "value_shape", shape, "kind"_a, "parts"_a);
  module.def("own_dtypes", own_dtypes, "format"_a);
  def_operation(module, "quantize", to_parts, "kind"_a, "x"_a, "format"_a.none(),
                "rounding"_a.none(), "swizzled"_a.none(), "settings"_a.none());
  def_operation(module, "dequantize", to_values, "kind"_a, "parts"_a, "dtype"_a.none(),
                "settings"_a.none());
  def_operation(module, "convert_scales", to_other_layout, "kind"_a, "parts"_a,
                "settings"_a.none());
}

}  // namespace truetile::python
