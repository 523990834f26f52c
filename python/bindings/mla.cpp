#include "attention.hpp"
#include "calls.hpp"
#include "paged.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

// `tensors` is (q_nope, q_pe, kv_cache, page_table, kv_lens, kv_scale, out), and `values` is
// (scale, num_splits).
struct MlaCall {
  MlaCall(nb::handle kind, const nb::tuple& tensors, const nb::tuple& values)
      : arrays(kind, tensors[0]),
        inputs{arrays.input("q_nope", tensors[0]),
               arrays.input("q_pe", tensors[1]),
               arrays.input("kv_cache", tensors[2], kCacheTypes),
               arrays.indices("page_table", tensors[3]),
               arrays.indices("kv_lens", tensors[4]),
               view_scale(arrays, "kv_scale", tensors[5])},
        options{to_number("scale", values[0], "a float"), to_integer("num_splits", values[1])} {}

  Arrays arrays;
  MlaInputs inputs;
  MlaOptions options;
};

nb::object decode(nb::handle kind, const nb::tuple& tensors, const nb::tuple& values,
                  nb::handle return_lse, nb::handle settings) {
  MlaCall arguments(kind, tensors, values);
  const TensorView& q = arguments.inputs.q_nope;
  const AttentionShape shape = mla_decode_shape(arguments.inputs, arguments.options);
  const std::array lse_shape = {shape.batch, shape.heads, shape.queries};
  const AttentionResults results(arguments.arrays, std::span(q.shape).first(q.rank),
                                 std::span(lse_shape).first(q.rank - 1), tensors[6], return_lse);
  const Execution execution = arguments.arrays.execution(q.device, to_settings(settings));
  call([&] { mla_decode(arguments.inputs, results.views(), arguments.options, execution); });
  return results.finish();
}

Plan plan_mla(nb::handle kind, const nb::tuple& tensors, const nb::tuple& values, nb::handle arch,
              nb::handle compiler, nb::handle settings) {
  const MlaCall mla(kind, tensors, values);
  const TargetOverride target = {to_text("arch", arch), to_text("compiler", compiler)};
  const Settings chosen = to_settings(settings);
  return call([&] { return explain_mla_decode(mla.inputs, mla.options, target, chosen); });
}

}  // namespace

void bind_mla(nb::module_& module) {
  using namespace nb::literals;
  def_operation(module, "mla_decode", decode, "kind"_a, "tensors"_a, "options"_a,
                "return_lse"_a.none(), "settings"_a.none());
  module.def("explain_mla_decode", plan_mla, "kind"_a, "tensors"_a, "options"_a, "arch"_a.none(),
             "compiler"_a.none(), "settings"_a.none());
}

}  // namespace truetile::python
