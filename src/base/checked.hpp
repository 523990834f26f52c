// 64-bit arithmetic that throws instead of wrapping. `what` names the result in the error.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "base/text.hpp"

namespace truetile {

inline std::int64_t checked_product(const char* what, std::initializer_list<std::int64_t> factors) {
  std::int64_t product = 1;
  for (const std::int64_t factor : factors) {
    if (factor == 0) return 0;
  }
  for (const std::int64_t factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product)) fail(what, " does not fit 64 bits");
  }
  return product;
}

inline std::int64_t checked_sum(const char* what, std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail(what, " does not fit 64 bits");
  return sum;
}

}  // namespace truetile
