#include <nanobind/stl/array.h>

#include "arrays.hpp"
#include "calls.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

// `tensors` and `values` are the tuples that truetile._attention builds.
struct AttentionCall {
  AttentionCall(nb::handle kind, const nb::tuple& tensors, const nb::tuple& values)
      : arrays(kind, tensors[0]),
        inputs{arrays.input("q", tensors[0]), arrays.input("k", tensors[1]),
               arrays.input("v", tensors[2])},
        options{.causal = to_flag("causal", values[0]),
                .window = to_window(values[1]),
                .scale = to_number("scale", values[2]),
                .softcap = to_number("softcap", values[3]),
                .sinks = arrays.optional_input("sinks", tensors[3]),
                .alibi_slopes = arrays.optional_input("alibi_slopes", tensors[4])} {
    to_flag("deterministic", values[4]);  // forward always is
  }

  Arrays arrays;
  AttentionInputs inputs;
  AttentionOptions options;
};

nb::object forward(nb::handle kind, const nb::tuple& tensors, const nb::tuple& options,
                   nb::handle return_lse, nb::object out, nb::handle settings) {
  AttentionCall arguments(kind, tensors, options);
  Arrays& arrays = arguments.arrays;
  const AttentionShape shape = attention_shape(arguments.inputs, arguments.options);
  if (out.is_none()) out = arrays.empty({shape.batch, shape.queries, shape.heads, shape.value_dim});
  AttentionOutputs outputs = {arrays.output("out", out)};
  nb::object lse;
  if (to_flag("return_lse", return_lse)) {
    lse = arrays.empty({shape.batch, shape.heads, shape.queries}, "float32");
    outputs.lse = arrays.output("lse", lse);
  }
  const Execution execution = arrays.execution(arguments.inputs.q.device, to_settings(settings));
  call([&] { attention(arguments.inputs, outputs, arguments.options, execution); });
  return lse.is_valid() ? nb::object(nb::make_tuple(out, lse)) : out;
}

Plan explain(nb::handle kind, const nb::tuple& tensors, const nb::tuple& options, nb::handle arch,
             nb::handle compiler, nb::handle settings) {
  const AttentionCall arguments(kind, tensors, options);
  const TargetOverride target = {to_text("arch", arch), to_text("compiler", compiler)};
  const Settings chosen = to_settings(settings);
  return call(
      [&] { return explain_attention(arguments.inputs, arguments.options, target, chosen); });
}

Cost cost(const std::array<std::int64_t, 7>& sizes, nb::handle dtype, bool causal,
          nb::handle window) {
  const auto [batch, queries, keys, heads, kv_heads, head_dim, value_dim] = sizes;
  return attention_cost({batch, queries, keys, heads, kv_heads, head_dim, value_dim},
                        to_dtype("dtype", dtype), {.causal = causal, .window = to_window(window)});
}

}  // namespace

void bind_attention(nb::module_& module) {
  using namespace nb::literals;
  module.def("attention", forward, "kind"_a, "tensors"_a, "options"_a, "return_lse"_a.none(),
             "out"_a.none(), "settings"_a.none());
  module.def("explain_attention", explain, "kind"_a, "tensors"_a, "options"_a, "arch"_a.none(),
             "compiler"_a.none(), "settings"_a.none());
  module.def("attention_cost", cost, "sizes"_a, "dtype"_a, "causal"_a, "window"_a);
}

}  // namespace truetile::python
