#pragma once

#include "common/element.cuh"
#include "common/gemm_result.hpp"

namespace truetile::kernels {

// alpha times the factors, as two floats, since their product may lie outside float32's range where
// the result does not.
struct Factor {
  float first;  // 1, unless the whole is extreme
  float second;

  explicit TT_DEVICE Factor(const GemmResult& result) {
    double whole = result.alpha;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (result.factors[i] != nullptr) whole *= *result.factors[i];
    }
    const double rest = fabs(whole) > 0x1p60 ? 0x1p-64 : fabs(whole) < 0x1p-60 ? 0x1p64 : 1;
    first = rest < 1 ? 0x1p64F : rest > 1 ? 0x1p-64F : 1;
    second = static_cast<float>(whole * rest);
  }
};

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
