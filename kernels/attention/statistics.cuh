// How backward's statistics come from a query's LSE, its output and that output's gradient.
#pragma once

#include "attention/backward_params.hpp"
#include "ptx/math.cuh"

namespace truetile::kernels {

inline constexpr int kVectorElements = 8;

// Eight 16-bit elements.
struct alignas(16) Vector {
  u32 pairs[kVectorElements / 2];

  static TT_DEVICE Vector at(const u16* source) { return *reinterpret_cast<const Vector*>(source); }

  TT_DEVICE float widened(int index, Element element) const {
    return ptx::widen(pairs[index / 2] >> 16 * (index % 2), element);
  }

  // `residual` has a byte for each element.
  TT_DEVICE float unrounded(int index, uint2 residual, Element element) const {
    const u32 word = __byte_perm(index < 4 ? residual.x : residual.y, 0, index % 4 << 12 | 0x444);
    return with_residual(widened(index, element), word, element);
  }

  static TT_DEVICE void write(u16* destination, const float (&values)[kVectorElements],
                              Element element) {
    Vector rounded;
#pragma unroll
    for (int i = 0; i < kVectorElements; i += 2) {
      rounded.pairs[i / 2] = element == Element::bfloat16
                                 ? ptx::pack<Element::bfloat16>(values[i], values[i + 1])
                                 : ptx::pack<Element::float16>(values[i], values[i + 1]);
    }
    *reinterpret_cast<Vector*>(destination) = rounded;
  }
};

// `dot` is dO . O.
TT_DEVICE Statistic statistic_of(float lse, float dlse, float dot) {
  if (lse == -ptx::infinity()) return {ptx::infinity(), 0};
  float log_sum = lse * kLog2E;
  if (fabsf(log_sum) > kUnresolvedLogSum) log_sum *= 1 - copysignf(kLogSumMargin, log_sum);
  return {log_sum, dlse - dot};
}

}  // namespace truetile::kernels
