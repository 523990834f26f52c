#pragma once

#include "common/element.cuh"
#include "common/gemm_result.hpp"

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

template <Element kElement>
TT_DEVICE Stored<kElement>* row_of(const GemmResult& result, int token) {
  return static_cast<Stored<kElement>*>(result.data) + token * result.row_stride;
}

}  // namespace truetile::kernels
