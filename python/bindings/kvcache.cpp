// The tuples are those that truetile._kvcache builds.
#include "attention.hpp"
#include "calls.hpp"
#include "paged.hpp"
#include "values.hpp"

namespace truetile::python {
namespace {

// Whether a pair of arguments is there, without which `dependent` makes no sense.
bool both_given(std::array<const char*, 3> names, nb::handle first, nb::handle second,
                nb::handle dependent) {
  const auto refuse_without = [&](int given, int missing) {
    refuse(names[given], "is given without {}; it is accepted only with it", names[missing]);
  };
  if (first.is_none() != second.is_none()) refuse_without(first.is_none(), second.is_none());
  if (first.is_none() && !dependent.is_none()) refuse_without(2, 0);
  return !first.is_none();
}

struct KvCacheCall {
  KvCacheCall(nb::handle kind, const nb::tuple& tensors, const nb::tuple& cache,
              const nb::tuple& requests, const nb::tuple& appended, const nb::tuple& rotary,
              const nb::tuple& values)
      : arrays(kind, tensors[0]),
        inputs{
            .q = arrays.input("q", tensors[0]),
            .cache = view_cache(arrays, cache, appended[0].is_none() ? Role::input : Role::output),
            .page_table = arrays.optional_indices("page_table", requests[1]),
            .cache_batch_idx = arrays.optional_indices("cache_batch_idx", requests[2]),
            .cache_leftpad = arrays.optional_indices("cache_leftpad", requests[3]),
            .cu_seqlens_q = arrays.optional_indices("cu_seqlens_q", requests[4])},
        options{view_options(arrays, values, tensors[1], tensors[2]),
                to_integer("num_splits", values[4])} {
    if (arrays.is_array(requests[0])) {
      inputs.cache_seqlens = arrays.indices("cache_seqlens", requests[0]);
    } else {
      inputs.cache_seqlens =
          to_integer("cache_seqlens", requests[0], "an integer, an array like q, or None");
    }
    if (both_given({"k", "v", "cu_seqlens_k_new"}, appended[0], appended[1], appended[2])) {
      inputs.appended = {arrays.input("k", appended[0]), arrays.input("v", appended[1]),
                         arrays.optional_indices("cu_seqlens_k_new", appended[2])};
    }
    const bool interleaved = to_flag("rotary_interleaved", rotary[2]);
    if (both_given({"rotary_cos", "rotary_sin", "rotary_seqlens"}, rotary[0], rotary[1],
                   rotary[3])) {
      inputs.rotary = {arrays.input("rotary_cos", rotary[0]), arrays.input("rotary_sin", rotary[1]),
                       interleaved, arrays.optional_indices("rotary_seqlens", rotary[3])};
    }
  }

  Arrays arrays;
  KvCacheInputs inputs;
  PagedOptions options;
};

nb::object attend_kvcache(nb::handle kind, const nb::tuple& tensors, const nb::tuple& cache,
                          const nb::tuple& requests, const nb::tuple& appended,
                          const nb::tuple& rotary, const nb::tuple& values, nb::handle return_lse,
                          nb::handle settings) {
  KvCacheCall arguments(kind, tensors, cache, requests, appended, rotary, values);
  const KvCacheInputs& inputs = arguments.inputs;
  const AttentionResults results(arguments.arrays,
                                 kvcache_attention_shape(inputs, arguments.options),
                                 inputs.cu_seqlens_q.has_value(), tensors[3], return_lse);
  const Execution execution = arguments.arrays.execution(inputs.q.device, to_settings(settings));
  call([&] { kvcache_attention(inputs, results.views(), arguments.options, execution); });
  if (inputs.appended) {
    arguments.arrays.mark_written(cache[0]);
    arguments.arrays.mark_written(cache[1]);
  }
  return results.finish();
}

Plan plan_kvcache(nb::handle kind, const nb::tuple& tensors, const nb::tuple& cache,
                  const nb::tuple& requests, const nb::tuple& appended, const nb::tuple& rotary,
                  const nb::tuple& values, nb::handle arch, nb::handle compiler,
                  nb::handle settings) {
  const KvCacheCall step(kind, tensors, cache, requests, appended, rotary, values);
  const TargetOverride target = {to_text("arch", arch), to_text("compiler", compiler)};
  const Settings chosen = to_settings(settings);
  return call([&] { return explain_kvcache_attention(step.inputs, step.options, target, chosen); });
}

}  // namespace

void bind_kvcache(nb::module_& module) {
  using namespace nb::literals;
  def_operation(module, "kvcache_attention", attend_kvcache, "kind"_a, "tensors"_a, "cache"_a,
                "requests"_a, "appended"_a, "rotary"_a, "options"_a, "return_lse"_a.none(),
                "settings"_a.none());
  module.def("explain_kvcache_attention", plan_kvcache, "kind"_a, "tensors"_a, "cache"_a,
             "requests"_a, "appended"_a, "rotary"_a, "options"_a, "arch"_a.none(),
             "compiler"_a.none(), "settings"_a.none());
}

}  // namespace truetile::python
