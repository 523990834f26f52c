#include "attention.hpp"

#include <nanobind/stl/array.h>

#include "calls.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

// The tuples are those that truetile._attention builds. `packing` is empty for a dense batch.
struct AttentionCall {
  AttentionCall(nb::handle kind, const nb::tuple& tensors, const nb::tuple& packing,
                const nb::tuple& values)
      : arrays(kind, tensors[0]),
        inputs{arrays.input("q", tensors[0]), arrays.input("k", tensors[1]),
               arrays.input("v", tensors[2])},
        options(view_options(arrays, values, tensors[3], tensors[4])) {
    options.deterministic = to_flag("deterministic", values[4]);
    options.dropout = {to_number("dropout_p", values[5], "a float").value_or(0),
                       arrays.optional_input("dropout_seed", values[6], std::array{DType::int64})};
    if (packing.empty()) return;
    inputs.packing = {
        arrays.indices("cu_seqlens_q", packing[0]), arrays.indices("cu_seqlens_k", packing[1]),
        to_integer("max_seqlen_q", packing[2]), to_integer("max_seqlen_k", packing[3])};
  }

  Execution execution(nb::handle settings) {
    return arrays.execution(inputs.q.device, to_settings(settings));
  }

  Arrays arrays;
  AttentionInputs inputs;
  AttentionOptions options;
};

std::span<const std::int64_t> axes_of(std::initializer_list<std::int64_t> sizes, bool packed) {
  return std::span(sizes).subspan(packed ? 1 : 0);
}

nb::object forward(nb::handle kind, const nb::tuple& tensors, const nb::tuple& packing,
                   const nb::tuple& options, nb::handle return_lse, nb::handle settings) {
  AttentionCall arguments(kind, tensors, packing, options);
  const AttentionResults results(arguments.arrays,
                                 attention_shape(arguments.inputs, arguments.options),
                                 !packing.empty(), tensors[5], return_lse);
  const Execution execution = arguments.execution(settings);
  call([&] { attention(arguments.inputs, results.views(), arguments.options, execution); });
  return results.finish();
}

// Returns (out, lse, residual). A float32 output has lost nothing, so its residual has no columns.
nb::object forward_with_residual(nb::handle kind, const nb::tuple& tensors,
                                 const nb::tuple& packing, const nb::tuple& options,
                                 nb::handle settings) {
  AttentionCall arguments(kind, tensors, packing, options);
  const AttentionShape shape = attention_shape(arguments.inputs, arguments.options);
  const bool packed = !packing.empty();
  const AttentionResults results(arguments.arrays, shape, packed, nb::none(), Py_True);
  AttentionOutputs views = results.views();
  const std::int64_t columns = views.out.dtype == DType::float32 ? 0 : shape.value_dim;
  const Fresh residual = arguments.arrays.fresh(
      "residual", axes_of({shape.batch, shape.heads, shape.queries, columns}, packed),
      DType::uint8);
  if (columns > 0) views.residual = residual.view;
  const Execution execution = arguments.execution(settings);
  call([&] { attention(arguments.inputs, views, arguments.options, execution); });
  return results.finish() + nb::make_tuple(residual.array);
}

// `results` is (out, lse, dout, dlse, residual).
nb::tuple backward(nb::handle kind, const nb::tuple& tensors, const nb::tuple& packing,
                   const nb::tuple& options, const nb::tuple& results, nb::handle settings) {
  AttentionCall arguments(kind, tensors, packing, options);
  Arrays& arrays = arguments.arrays;
  arguments.options.deterministic |= arrays.must_be_deterministic();
  attention_shape(arguments.inputs, arguments.options);  // refuse bad sizes before allocating them
  const Fresh dq = arrays.empty_like("dq", arguments.inputs.q);
  const Fresh dk = arrays.empty_like("dk", arguments.inputs.k);
  const Fresh dv = arrays.empty_like("dv", arguments.inputs.v);
  AttentionBackward views = {.inputs = arguments.inputs,
                             .out = arrays.input("out", results[0]),
                             .lse = arrays.input("lse", results[1]),
                             .dout = arrays.input("dout", results[2]),
                             .dlse = arrays.optional_input("dlse", results[3]),
                             .gradients = {dq.view, dk.view, dv.view}};
  const auto residual = arrays.optional_input("residual", results[4], std::array{DType::uint8});
  if (residual && (views.out.dtype != DType::float32 || residual->size() > 0)) {
    views.residual = residual;
  }
  Fresh dsinks = {nb::none()};
  if (arguments.options.sinks) {
    dsinks = arrays.empty_like("dsinks", *arguments.options.sinks, "float32");
    views.gradients.dsinks = dsinks.view;
  }
  const Execution execution = arguments.execution(settings);
  call([&] { attention_backward(views, arguments.options, execution); });
  return nb::make_tuple(dq.array, dk.array, dv.array, dsinks.array);
}

Plan explain(nb::handle kind, const nb::tuple& tensors, const nb::tuple& packing,
             const nb::tuple& options, bool backward, nb::handle arch, nb::handle compiler,
             nb::handle settings) {
  AttentionCall arguments(kind, tensors, packing, options);
  if (backward) arguments.options.deterministic |= arguments.arrays.must_be_deterministic();
  const TargetOverride target = {to_text("arch", arch), to_text("compiler", compiler)};
  const Settings chosen = to_settings(settings);
  const auto explain_pass = backward ? explain_attention_backward : explain_attention;
  return call([&] { return explain_pass(arguments.inputs, arguments.options, target, chosen); });
}

template <auto kCount>
Cost cost(const std::array<std::int64_t, 7>& sizes, nb::handle dtype, bool causal,
          nb::handle window) {
  const auto [batch, queries, keys, heads, kv_heads, head_dim, value_dim] = sizes;
  return kCount({batch, queries, keys, heads, kv_heads, head_dim, value_dim},
                to_dtype("dtype", dtype), {.causal = causal, .window = to_window(window)});
}

}  // namespace

AttentionOptions view_options(Arrays& arrays, const nb::tuple& values, nb::handle sinks,
                              nb::handle alibi_slopes) {
  return {.causal = to_flag("causal", values[0]),
          .window = to_window(values[1]),
          .scale = to_number("scale", values[2]),
          .softcap = to_number("softcap", values[3]),
          .sinks = arrays.optional_input("sinks", sinks),
          .alibi_slopes = arrays.optional_input("alibi_slopes", alibi_slopes)};
}

AttentionResults::AttentionResults(Arrays& arrays, std::span<const std::int64_t> out_shape,
                                   std::span<const std::int64_t> lse_shape, nb::handle out,
                                   nb::handle return_lse)
    : arrays_(arrays), in_place_(!out.is_none()) {
  const Fresh written = in_place_ ? Fresh{nb::borrow(out), arrays.output("out", out)}
                                  : arrays.fresh_floats("out", out_shape);
  out_ = written.array;
  views_.out = written.view;
  if (to_flag("return_lse", return_lse)) {
    const Fresh lse = arrays.fresh_floats("lse", lse_shape, "float32");
    lse_ = lse.array;
    views_.lse = lse.view;
  }
}

AttentionResults::AttentionResults(Arrays& arrays, const AttentionShape& shape, bool packed,
                                   nb::handle out, nb::handle return_lse)
    : AttentionResults(
          arrays, axes_of({shape.batch, shape.queries, shape.heads, shape.value_dim}, packed),
          axes_of({shape.batch, shape.heads, shape.queries}, packed), out, return_lse) {}

nb::object AttentionResults::finish() const {
  if (in_place_) arrays_.mark_written(out_);
  return lse_.is_valid() ? nb::object(nb::make_tuple(out_, lse_)) : out_;
}

void bind_attention(nb::module_& module) {
  using namespace nb::literals;
  def_operation(module, "attention", forward, "kind"_a, "tensors"_a, "packing"_a, "options"_a,
                "return_lse"_a.none(), "settings"_a.none());
  def_operation(module, "attention_with_residual", forward_with_residual, "kind"_a, "tensors"_a,
                "packing"_a, "options"_a, "settings"_a.none());
  def_operation(module, "attention_backward", backward, "kind"_a, "tensors"_a, "packing"_a,
                "options"_a, "results"_a, "settings"_a.none());
  module.def("explain_attention", explain, "kind"_a, "tensors"_a, "packing"_a, "options"_a,
             "backward"_a, "arch"_a.none(), "compiler"_a.none(), "settings"_a.none());
  module.def("attention_cost", cost<attention_cost>, "sizes"_a, "dtype"_a, "causal"_a, "window"_a);
  module.def("attention_backward_cost", cost<attention_backward_cost>, "sizes"_a, "dtype"_a,
             "causal"_a, "window"_a);
}

}  // namespace truetile::python
