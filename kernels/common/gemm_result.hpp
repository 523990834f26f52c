#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

// The (tokens, features) result of a product: sum * alpha * factors + bias.
struct GemmResult {
  void* data;
  i64 row_stride;
  Element element;
  int tokens;
  int features;
  float alpha;
  const float* factors[3];  // each 1 if null
  HeadTable bias;           // with a "head" for each feature
};

}  // namespace truetile::kernels
