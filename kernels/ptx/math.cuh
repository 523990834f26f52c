// Special functions and conversions.
#pragma once

#include "ptx/warp.cuh"

namespace truetile::kernels::ptx {

TT_DEVICE float infinity() { return __int_as_float(0x7f800000); }

TT_DEVICE float nan() { return __int_as_float(0x7fffffff); }

// Stops at 2^-126.
TT_DEVICE float power_of_two(int power) { return __int_as_float(::max(power + 127, 1) << 23); }

TT_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TT_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TT_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Keeps NaN.
TT_DEVICE float relu(float x) {
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
  return y;
}

// Relative error 2^-11.
TT_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The lowest `count` bits, or all 32 if `count` is larger.
TT_DEVICE u32 low_bits(u32 count) {
  u32 bits;
  asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(count));
  return bits;
}

template <Element kElement>
TT_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kElement == Element::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

TT_DEVICE float widen(u16 bits, Element element) {
  float half;
  asm("cvt.f32.f16 %0, %1;" : "=f"(half) : "h"(bits));
  return element == Element::bfloat16 ? __uint_as_float(static_cast<u32>(bits) << 16) : half;
}

}  // namespace truetile::kernels::ptx
