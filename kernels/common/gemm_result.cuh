#pragma once

#include "common/gemm_result.hpp"
#include "common/head_table.cuh"

namespace truetile::kernels {

TT_DEVICE float factor_of(const GemmResult& result) {
  float factor = result.alpha;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (result.factors[i] != nullptr) factor *= *result.factors[i];
  }
  return factor;
}

// Any feature past the last gets the last one's.
TT_DEVICE float bias_of(const GemmResult& result, int feature) {
  if (result.bias.data == nullptr) return 0;
  return lookup(result.bias, 0, smaller(feature, result.features - 1));
}

// Without branches, since kernels unroll many of these.
TT_DEVICE void write_if(bool exists, const GemmResult& result, i64 offset, float value) {
  const u16 bits = result.element == Element::bfloat16 ? ptx::pack<Element::bfloat16>(value, 0)
                                                       : ptx::pack<Element::float16>(value, 0);
  const bool wide = result.element == Element::float32;
  if (exists && wide) static_cast<float*>(result.data)[offset] = value;
  if (exists && !wide) static_cast<u16*>(result.data)[offset] = bits;
}

}  // namespace truetile::kernels
