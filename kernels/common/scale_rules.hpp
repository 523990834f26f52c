// How scales are chosen. Host and device both compile these rules, and so write the same bits:
// there is no sum for a compiler to fuse, and each product and quotient is rounded correctly.
#pragma once

#include "common/block_format.hpp"

namespace truetile::kernels {

struct Minifloat {
  int sign_bit;
  int mantissa_bits;
  int min_exponent;  // of normal values
  u32 largest_bits;  // the largest finite value, as a float
};

inline constexpr Minifloat kE4M3 = {0x80, 3, -6, 0x43e00000};   // 448
inline constexpr Minifloat kE5M2 = {0x80, 2, -14, 0x47600000};  // 57344
inline constexpr Minifloat kE2M1 = {0x8, 1, 0, 0x40c00000};     // 6

constexpr Minifloat element_type(Format format) {
  if (is_fp4(format)) return kE2M1;
  return format == Format::mxfp8 ? kE4M3 : kE5M2;
}

// Magnitudes are compared by their bits, which puts NaN above infinity.
inline constexpr u32 kInfinityBits = 0x7f800000;
inline constexpr u32 kNanBits = 0x7fffffff;
inline constexpr u32 kMantissaBits = 0x007fffff;

inline constexpr u32 kMxNan = 255;

// The E8M0 scale of a block whose largest magnitude has these bits. Rounded up, it is the smallest
// that clips nothing; else it puts that magnitude in the elements' top binade. At most 253 or NaN.
constexpr u32 mx_scale(u32 largest_bits, Minifloat type, bool round_up) {
  const u32 carry = round_up ? ~type.largest_bits & kMantissaBits : 0;
  const int top_exponent = static_cast<int>(type.largest_bits >> 23) - 127;
  const int scale = static_cast<int>((largest_bits + carry) >> 23) - top_exponent;
  return largest_bits < kInfinityBits ? larger(scale, 0) : kMxNan;
}

// The bits of an E8M0 scale as a float. 2^-127 is subnormal.
constexpr u32 mx_scale_bits(u32 scale) {
  if (scale == kMxNan) return kNanBits;
  return scale == 0 ? 1 << 22 : scale << 23;
}

// The bits of the reciprocal of a scale that mx_scale() chose.
constexpr u32 mx_multiplier_bits(u32 scale) {
  return scale == kMxNan ? kNanBits : (254 - scale) << 23;
}

// NVFP4 has two levels. The global scale gives the tensor's largest block the largest E4M3 scale.
inline constexpr float kLargestFloat = 0x1.fffffep127F;
inline constexpr float kLargestE2M1 = 6;
inline constexpr float kLargestE4M3 = 448;
inline constexpr float kSmallestNvfp4Scale = 0x1p-6F;
inline constexpr float kSmallestGlobalScale = 0x1p-121F;  // keeps every multiplier finite

constexpr float nvfp4_global_scale(float largest_finite) {
  const float scale = largest_finite / (kLargestE4M3 * kLargestE2M1);
  return scale < kSmallestGlobalScale ? kSmallestGlobalScale : scale;
}

// A block's scale, yet to be rounded to E4M3. NaN unless `largest` is finite.
constexpr float nvfp4_scale(float largest, float global_scale) {
  const float scale = largest / kLargestE2M1 / global_scale;
  if (scale < kSmallestNvfp4Scale) return kSmallestNvfp4Scale;
  return largest <= kLargestFloat ? scale : largest * 0;
}

constexpr float nvfp4_multiplier(float rounded_scale, float global_scale) {
  return 1 / global_scale / rounded_scale;
}

}  // namespace truetile::kernels
