// `a` is the parts of a BlockScaled, or a tuple of one plain array. `values` holds the keywords of
// truetile.scaled_mm, in their order.
#include "block_scaled.hpp"
#include "calls.hpp"
#include "truetile/rehearsal.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

struct Keywords {
  explicit Keywords(const nb::tuple& values)
      : alpha(values[0]), bias(values[1]), out_dtype(values[2]), fast(values[3]), out(values[4]) {}

  nb::handle alpha, bias, out_dtype, fast, out;
};

ScaledMmInputs view_inputs(Arrays& arrays, const nb::tuple& a, const nb::tuple& b) {
  using Operand = decltype(ScaledMmInputs::a);
  return {a.size() == 1
              ? Operand(arrays.input("a", a[0], std::array{DType::float16, DType::bfloat16}))
              : Operand(view_block_scaled(arrays, a, {"a.data", "a.scales", "a.global_scale"})),
          view_block_scaled(arrays, b, {"b.data", "b.scales", "b.global_scale"})};
}

ScaledMmOptions view_product_options(Arrays& arrays, const Keywords& keywords) {
  ScaledMmOptions options = {.bias = arrays.optional_input("bias", keywords.bias),
                             .fast = to_flag("fast", keywords.fast)};
  if (arrays.is_array(keywords.alpha)) {
    options.alpha = arrays.input("alpha", keywords.alpha, kFloat32);
  } else {
    constexpr const char* kAccepted = "a float, one float32 in an array like b's, or None";
    const double alpha = to_number("alpha", keywords.alpha, kAccepted).value_or(1);
    if (alpha != 0 && static_cast<float>(alpha) == 0) {
      refuse("alpha", "is {!r}; as a float32 it would be 0", keywords.alpha);
    }
    options.alpha = static_cast<float>(alpha);
  }
  return options;
}

DType to_out_dtype(nb::handle value) {
  return value.is_none() ? DType::bfloat16 : to_dtype("out_dtype", value);
}

Fresh given_out(Arrays& arrays, nb::handle out, nb::handle out_dtype) {
  const TensorView view = arrays.output("out", out);
  if (!out_dtype.is_none() && to_out_dtype(out_dtype) != view.dtype) {
    refuse("out", "has dtype {}; it must be {}, like out_dtype", out.attr("dtype"), out_dtype);
  }
  return {nb::borrow(out), view};
}

nb::object multiply(nb::handle kind, const nb::tuple& a, const nb::tuple& b,
                    const nb::tuple& values, nb::handle settings) {
  Arrays arrays(kind, a[0]);
  const ScaledMmInputs inputs = view_inputs(arrays, a, b);
  const Keywords keywords(values);
  const ScaledMmOptions options = view_product_options(arrays, keywords);
  const bool in_place = !keywords.out.is_none();
  const Fresh out =
      in_place ? given_out(arrays, keywords.out, keywords.out_dtype)
               : arrays.fresh("out", scaled_mm_shape(inputs), to_out_dtype(keywords.out_dtype));
  const Execution execution = arrays.execution(inputs.b.data.device, to_settings(settings));
  call([&] { scaled_mm(inputs, out.view, options, execution); });
  if (in_place) arrays.mark_written(out.array);
  return out.array;
}

nb::str rehearse(nb::handle kind, const nb::tuple& a, const nb::tuple& b, const nb::tuple& values,
                 bool block_scales, nb::handle settings) {
  Arrays arrays(kind, a[0]);
  const ScaledMmInputs inputs = view_inputs(arrays, a, b);
  const Keywords keywords(values);
  const ScaledMmOptions options = view_product_options(arrays, keywords);
  const Fresh out = given_out(arrays, keywords.out, keywords.out_dtype);
  const Execution execution = arrays.execution(inputs.b.data.device, to_settings(settings));
  const std::string refusal =
      call([&] { return rehearse_cublas_lt(inputs, out.view, options, block_scales, execution); });
  arrays.mark_written(out.array);
  return nb::str(refusal.c_str());
}

Plan plan_product(nb::handle kind, const nb::tuple& a, const nb::tuple& b, const nb::tuple& values,
                  nb::handle arch, nb::handle compiler, nb::handle settings) {
  Arrays arrays(kind, a[0]);
  const ScaledMmInputs inputs = view_inputs(arrays, a, b);
  const ScaledMmOptions options = view_product_options(arrays, Keywords(values));
  const TargetOverride target = {to_text("arch", arch), to_text("compiler", compiler)};
  const Settings chosen = to_settings(settings);
  return call([&] { return explain_scaled_mm(inputs, options, target, chosen); });
}

Cost product_cost(nb::handle kind, const nb::tuple& a, const nb::tuple& b, nb::handle out_dtype) {
  Arrays arrays(kind, a[0]);
  return scaled_mm_cost(view_inputs(arrays, a, b), to_out_dtype(out_dtype));
}

}  // namespace

void bind_scaled_mm(nb::module_& module) {
  using namespace nb::literals;
  def_operation(module, "scaled_mm", multiply, "kind"_a, "a"_a, "b"_a, "options"_a,
                "settings"_a.none());
  module.def("explain_scaled_mm", plan_product, "kind"_a, "a"_a, "b"_a, "options"_a,
             "arch"_a.none(), "compiler"_a.none(), "settings"_a.none());
  module.def("rehearse_cublas_lt", rehearse, "kind"_a, "a"_a, "b"_a, "options"_a, "block_scales"_a,
             "settings"_a.none());
  module.def("scaled_mm_cost", product_cost, "kind"_a, "a"_a, "b"_a, "out_dtype"_a.none());
}

}  // namespace truetile::python
