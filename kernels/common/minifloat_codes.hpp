// The 8-bit and 4-bit conversions in plain arithmetic, for the host and for GPUs before sm_89.
#pragma once

#include "common/scale_rules.hpp"

namespace truetile::kernels {

// Rounds to nearest, ties to even, and saturates. NaN sets every bit but the sign, which in E2M1
// is the code of 6. Branch-free, so that loops over it vectorise.
constexpr u8 encode(Minifloat type, float value) {
  const int bits = __builtin_bit_cast(int, value);
  const int magnitude = bits & 0x7fffffff;
  const int saturated = smaller(magnitude, static_cast<int>(type.largest_bits));
  const int first_binade = 127 + type.min_exponent;
  const int binade = larger(saturated >> 23, first_binade);
  // Floats just above this one are spaced like the binade's codes, so the addition rounds.
  const int offset = (binade + 23 - type.mantissa_bits) << 23;
  const float sum = __builtin_bit_cast(float, saturated) + __builtin_bit_cast(float, offset);
  const int steps = __builtin_bit_cast(int, sum) - offset;
  const int code = ((binade - first_binade) << type.mantissa_bits) + steps;
  const int nan = magnitude > 0x7f800000 ? -1 : 0;
  return (code | (bits >> 31 & type.sign_bit & ~nan)) | (nan & (type.sign_bit - 1));
}

// Takes an E4M3 code in the high byte of each half, and gives its value over 256 as a float16.
// At that scale the subnormals of the two formats line up.
constexpr u32 e4m3x2_over_256(u32 high_bytes) {
  const u32 magnitudes = high_bytes >> 1 & 0x3f803f80;
  // Only the code of NaN carries into the exponent's top bit, which makes it a float16 NaN.
  const u32 nans = (magnitudes + 0x00800080) & 0x40004000;
  return (high_bytes & 0x80008000) | magnitudes | nans;
}

}  // namespace truetile::kernels
