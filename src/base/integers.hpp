// Sizes, and arithmetic on them.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "base/text.hpp"
#include "core/types.hpp"

namespace truetile {

using kernels::ceil_div, kernels::round_up;
using std::int64_t;

// These two throw instead of wrapping. `what` names the result in the error.
inline int64_t checked_product(const char* what, std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    if (factor == 0) return 0;
  }
  for (const int64_t factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product)) fail(what, " does not fit 64 bits");
  }
  return product;
}

inline int64_t checked_sum(const char* what, int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail(what, " does not fit 64 bits");
  return sum;
}

}  // namespace truetile
