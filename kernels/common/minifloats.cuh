// Conversions of the 8-bit and 4-bit formats. They give the bits that base/minifloats.hpp gives.
#pragma once

#include "common/scale_rules.hpp"
#include "ptx/math.cuh"
#include "ptx/narrow.cuh"

namespace truetile::kernels {

// These call body<format>(), so that one kernel serves every format and branches only once.
template <class Body>
TT_DEVICE void with_mx_format(Format format, Body body) {
  if (format == Format::mxfp8) return body.template operator()<Format::mxfp8>();
  if (format == Format::mxfp4) return body.template operator()<Format::mxfp4>();
  body.template operator()<Format::mxfp8_e5m2>();
}

template <class Body>
TT_DEVICE void with_format(Format format, Body body) {
  if (format == Format::nvfp4) return body.template operator()<Format::nvfp4>();
  with_mx_format(format, body);
}

TT_DEVICE float from_e4m3(u8 code) {
  return ptx::widen(static_cast<u16>(ptx::e4m3x2_to_f16x2(code)), Element::float16);
}

// E5M2 is the upper byte of a float16.
TT_DEVICE u32 e5m2x2_to_f16x2(u16 codes) { return ptx::pick_bytes(codes, 0, 0x1404); }

TT_DEVICE float scale_value(Format format, u8 code) {
  return format == Format::nvfp4 ? from_e4m3(code) : __uint_as_float(mx_scale_bits(code));
}

// Of the four nibbles in the low half of `codes`.
TT_DEVICE u32 e2m1x4_to_e5m2x4(u32 codes) {
  const u32 magnitudes = ptx::pick_bytes(0x3e3c3800, 0x46444240, codes & 0x7777);
  return magnitudes | ptx::pick_bytes(0x8000, 0, codes >> 3 & 0x1111);
}

// Truncates, and sets the last bit if anything was lost. Rounding the result to a much narrower
// format then gives what rounding the float would.
TT_DEVICE u32 to_bf16x2_odd(float low, float high) {
  const u32 kept = ptx::pick_bytes(__float_as_uint(low), __float_as_uint(high), 0x7632);
  const u32 lost = ptx::pick_bytes(__float_as_uint(low), __float_as_uint(high), 0x5410);
  return kept | ptx::min_u16x2(lost, 0x00010001);
}

// Hopper has no instruction for E2M1. As a function of the magnitude m, the code is the least of
// 2m, m + 2, m/2 + 4 and 7, rounded to an integer. Adding 128, where bfloat16 steps by 1, does the
// rounding, ties to even included, and leaves the code in the low byte.
TT_DEVICE u32 e2m1_magnitudes(u32 pair) {
  constexpr u32 kBoth = 0x00010001;
  constexpr u32 kHalf = 0x3f00 * kBoth;
  constexpr u32 kOne = 0x3f80 * kBoth;
  constexpr u32 kTwo = 0x4000 * kBoth;
  const auto line = [&](u32 slope, u32 intercept) {
    return ptx::fma_magnitude_bf16x2(pair, slope, (0x4300 + intercept) * kBoth);
  };
  return ptx::min_bf16x2(ptx::min_bf16x2(line(kTwo, 0), line(kOne, 2)),
                         ptx::min_bf16x2(line(kHalf, 4), (0x4300 + 7) * kBoth));
}

// Eight codes from four pairs of bfloat16.
TT_DEVICE u32 to_e2m1x8(u32 first, u32 second, u32 third, u32 fourth) {
  const auto in_even_bytes = [](u32 low, u32 high) {
    const u32 magnitudes = ptx::pick_bytes(e2m1_magnitudes(low), e2m1_magnitudes(high), 0x6420);
    const u32 codes = magnitudes | (ptx::pick_bytes(low, high, 0xfdb9) & 0x08080808);
    return codes + (codes >> 4);
  };
  return ptx::pick_bytes(in_even_bytes(first, second), in_even_bytes(third, fourth), 0x6420);
}

}  // namespace truetile::kernels
