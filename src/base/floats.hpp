// Conversions between float and the 16-bit formats, branch-free so that loops over them vectorise,
// and the floating-point mode in which the host computes.
#pragma once

#include <bit>
#include <cfenv>
#include <cstdint>

namespace truetile {

inline float from_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
}

inline std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  return static_cast<std::uint16_t>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded >> 16);
}

inline float from_float16(std::uint16_t bits) {
  const std::int32_t magnitude = bits & 0x7fff;
  const std::int32_t rebias = magnitude >= 0x7c00 ? 224 << 23 : 112 << 23;
  const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::int32_t is_subnormal = magnitude < 0x400 ? -1 : 0;
  const std::int32_t widened =
      (subnormal & is_subnormal) | (((magnitude << 13) + rebias) & ~is_subnormal);
  return std::bit_cast<float>(static_cast<std::uint32_t>(widened) | (bits & 0x8000U) << 16);
}

inline std::uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffff;
  // Floats in [0.5, 1) are spaced like float16 subnormals, so the addition does the rounding.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff;
  const std::uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const std::uint32_t too_large = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  const std::uint32_t in_range = magnitude < 113U << 23 ? subnormal : normal;
  return static_cast<std::uint16_t>((bits >> 16 & 0x8000) |
                                    (magnitude >= 143U << 23 ? too_large : in_range));
}

// During `work`, this thread and those that it starts round to nearest, keep subnormal numbers and
// trap on nothing. Results must not depend on the caller's mode: torch.set_flush_denormal changes
// it, and so does loading a library that was built with -ffast-math. This is out of line, or the
// compiler could move arithmetic across the change of mode.
template <class Work>
[[gnu::noinline]] void in_default_float_mode(Work work) {
  struct CallersMode {
    std::fenv_t saved;
    ~CallersMode() { std::fesetenv(&saved); }
  } mode;
  std::fegetenv(&mode.saved);
  std::fesetenv(FE_DFL_ENV);
  work();
}

}  // namespace truetile
