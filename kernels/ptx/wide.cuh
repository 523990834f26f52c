// Instructions that take more operands at once from sm_100 on.
#pragma once

#include "ptx/math.cuh"

namespace truetile::kernels::ptx {

// Two floats, on which one instruction works.
struct Pair {
  u64 bits;

  TT_DEVICE Pair(float low, float high) {
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "f"(low), "f"(high));
  }
  TT_DEVICE Pair(float both = 0) : Pair(both, both) {}

  TT_DEVICE float2 halves() const {
    float2 values;
    asm("mov.b64 {%0, %1}, %2;" : "=f"(values.x), "=f"(values.y) : "l"(bits));
    return values;
  }
};

#define TT_PAIRED(function, instruction)                                             \
  TT_DEVICE Pair function(Pair a, Pair b) {                                          \
    asm(instruction ".f32x2 %0, %1, %2;" : "=l"(a.bits) : "l"(a.bits), "l"(b.bits)); \
    return a;                                                                        \
  }
TT_PAIRED(operator+, "add.rn")
TT_PAIRED(operator-, "sub.rn")
TT_PAIRED(operator*, "mul.rn")
TT_PAIRED(add_rounding_down, "add.rm")
#undef TT_PAIRED

TT_DEVICE Pair fma(Pair a, Pair b, Pair c) {
  asm("fma.rn.f32x2 %0, %1, %2, %3;" : "=l"(a.bits) : "l"(a.bits), "l"(b.bits), "l"(c.bits));
  return a;
}

template <Element kElement>
TT_DEVICE u32 pack(Pair values) {
  return pack<kElement>(values.halves().x, values.halves().y);
}

// These two give NaN if any operand is.
TT_DEVICE float max_or_nan(float a, float b, float c) {
  asm("max.NaN.f32 %0, %1, %2, %3;" : "=f"(a) : "f"(a), "f"(b), "f"(c));
  return a;
}

TT_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

// Adds a 16-bit element to a float.
template <Element kElement>
TT_DEVICE float add_widened(u16 term, float sum) {
  if constexpr (kElement == Element::bfloat16) {
    asm("add.rn.f32.bf16 %0, %1, %2;" : "=f"(sum) : "h"(term), "f"(sum));
  } else {
    asm("add.rn.f32.f16 %0, %1, %2;" : "=f"(sum) : "h"(term), "f"(sum));
  }
  return sum;
}

// A whole sector of global memory.
TT_DEVICE void store_eight_words(void* destination, const u32* words) {
  asm volatile("st.global.v8.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};" ::"l"(destination),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(words[4]),
               "r"(words[5]), "r"(words[6]), "r"(words[7]));
}

}  // namespace truetile::kernels::ptx
