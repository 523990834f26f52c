// Instructions on pairs of narrow values. The first of a pair is in the low bits.
#pragma once

#include "ptx/warp.cuh"

namespace truetile::kernels::ptx {

// Each nibble of `selector` picks one of the eight bytes.
TT_DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

// Unlike a shift, this becomes part of the instruction that uses it.
TT_DEVICE u16 half_of(u32 word, int index) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[index];
}

TT_DEVICE u32 e4m3_to_halves(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

TT_DEVICE float2 halves_to_floats(u32 halves) {
  float2 floats;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(floats.x), "=f"(floats.y)
      : "r"(halves));
  return floats;
}

// Saturates.
TT_DEVICE u16 floats_to_e4m3(float2 floats) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(floats.y), "f"(floats.x));
  return pair;
}

// These three take pairs of bfloat16, and keep subnormals and NaN.
TT_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

TT_DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

// The signs of the result mean nothing.
TT_DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  u32 larger;
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

}  // namespace truetile::kernels::ptx
