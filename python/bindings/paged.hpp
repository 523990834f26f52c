// What the bindings of calls on a paged cache share.
#pragma once

#include "arrays.hpp"
#include "truetile/paged.hpp"

namespace truetile::python {

inline constexpr std::array kCacheTypes = {DType::float16, DType::bfloat16, DType::float32,
                                           DType::float8_e4m3fn};

// None stands for 1.
CacheScale view_scale(Arrays& arrays, const char* name, nb::handle value);

// `cache` is (k_cache, v_cache, k_scale, v_scale).
PagedCache view_cache(Arrays& arrays, const nb::tuple& cache, Role role);

}  // namespace truetile::python
