// The tuples are those that truetile._paged builds.
#include "paged.hpp"

#include <cmath>

#include "attention.hpp"
#include "calls.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

// `tensors` is (q, sinks, alibi_slopes, out), `requests` is (page_table, kv_lens, cu_seqlens_q) and
// `values` is (causal, window, scale, softcap, num_splits).
struct PagedCall {
  PagedCall(nb::handle kind, const nb::tuple& tensors, const nb::tuple& cache,
            const nb::tuple& requests, const nb::tuple& values)
      : arrays(kind, tensors[0]),
        inputs{arrays.input("q", tensors[0]), view_cache(arrays, cache, Role::input),
               arrays.indices("page_table", requests[0]), arrays.indices("kv_lens", requests[1]),
               arrays.optional_indices("cu_seqlens_q", requests[2])},
        options{view_options(arrays, values, tensors[1], tensors[2]),
                to_integer("num_splits", values[4])} {}

  Arrays arrays;
  PagedInputs inputs;
  PagedOptions options;
};

nb::object attend_paged(nb::handle kind, const nb::tuple& tensors, const nb::tuple& cache,
                        const nb::tuple& requests, const nb::tuple& values, nb::handle return_lse,
                        nb::handle settings) {
  PagedCall arguments(kind, tensors, cache, requests, values);
  const PagedInputs& inputs = arguments.inputs;
  const AttentionResults results(arguments.arrays, paged_attention_shape(inputs, arguments.options),
                                 inputs.cu_seqlens_q.has_value(), tensors[3], return_lse);
  const Execution execution = arguments.arrays.execution(inputs.q.device, to_settings(settings));
  call([&] { paged_attention(inputs, results.views(), arguments.options, execution); });
  return results.finish();
}

Plan plan_paged(nb::handle kind, const nb::tuple& tensors, const nb::tuple& cache,
                const nb::tuple& requests, const nb::tuple& values, nb::handle arch,
                nb::handle compiler, nb::handle settings) {
  const PagedCall paged(kind, tensors, cache, requests, values);
  const TargetOverride target = {to_text("arch", arch), to_text("compiler", compiler)};
  const Settings chosen = to_settings(settings);
  return call([&] { return explain_paged_attention(paged.inputs, paged.options, target, chosen); });
}

void append(nb::handle kind, nb::handle k, nb::handle v, const nb::tuple& cache, nb::handle slots,
            nb::handle settings) {
  Arrays arrays(kind, k);
  const TensorView keys = arrays.input("k", k);
  const TensorView values = arrays.input("v", v);
  const PagedCache written = view_cache(arrays, cache, Role::output);
  const TensorView places = arrays.indices("slots", slots);
  const Execution execution = arrays.execution(keys.device, to_settings(settings));
  call([&] { append_kv(keys, values, written, places, execution); });
  arrays.mark_written(cache[0]);
  arrays.mark_written(cache[1]);
}

}  // namespace

CacheScale view_scale(Arrays& arrays, const char* name, nb::handle value) {
  if (value.is_none()) return 1.0F;
  if (!PyFloat_Check(value.ptr()) && arrays.is_array(value)) return arrays.input(name, value);
  constexpr const char* kAccepted = "a float, an array like the cache, or None";
  const double number = to_number(name, value, kAccepted).value_or(1);
  const auto rounded = static_cast<float>(number);
  if (rounded != number && (rounded == 0 || std::isinf(rounded))) {
    refuse(name, "is {!r}; a positive, finite float32 is accepted", value);
  }
  return rounded;
}

PagedCache view_cache(Arrays& arrays, const nb::tuple& cache, Role role) {
  return {arrays.view("k_cache", cache[0], kCacheTypes, role),
          arrays.view("v_cache", cache[1], kCacheTypes, role),
          view_scale(arrays, "k_scale", cache[2]), view_scale(arrays, "v_scale", cache[3])};
}

void bind_paged(nb::module_& module) {
  using namespace nb::literals;
  def_operation(module, "paged_attention", attend_paged, "kind"_a, "tensors"_a, "cache"_a,
                "requests"_a, "options"_a, "return_lse"_a.none(), "settings"_a.none());
  module.def("explain_paged_attention", plan_paged, "kind"_a, "tensors"_a, "cache"_a, "requests"_a,
             "options"_a, "arch"_a.none(), "compiler"_a.none(), "settings"_a.none());
  def_operation(module, "append_kv", append, "kind"_a, "k"_a, "v"_a.none(), "cache"_a,
                "slots"_a.none(), "settings"_a.none());
}

}  // namespace truetile::python
