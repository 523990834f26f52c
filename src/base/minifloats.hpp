// Conversions between float and the 8-bit and 4-bit formats.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "core/format.hpp"

namespace truetile {

using kernels::encode;

constexpr float decode(kernels::Minifloat type, unsigned code) {
  using Limits = std::numeric_limits<float>;
  const int magnitude = static_cast<int>(code) & (type.sign_bit - 1);
  const int binade = std::max((magnitude >> type.mantissa_bits) - 1, 0);
  const int steps = magnitude - (binade << type.mantissa_bits);
  const int step_exponent = type.min_exponent + binade - type.mantissa_bits;
  float value = static_cast<float>(steps) * std::bit_cast<float>((127 + step_exponent) << 23);
  if (value > std::bit_cast<float>(type.largest_bits)) {
    const bool starts_binade = steps == 1 << type.mantissa_bits;
    value = starts_binade ? Limits::infinity() : Limits::quiet_NaN();
  }
  return (code & type.sign_bit) != 0 ? -value : value;
}

// The value of every byte, by format. An FP4 code is the low nibble.
inline constexpr auto kElementValues = [] {
  std::array<std::array<float, 256>, 4> values{};
  for (std::size_t format = 0; format < values.size(); ++format) {
    for (unsigned code = 0; code < values[format].size(); ++code) {
      values[format][code] = decode(element_type(static_cast<Format>(format)), code);
    }
  }
  return values;
}();

constexpr float decode_element(Format format, unsigned code) {
  return kElementValues[static_cast<std::size_t>(format)][code];
}

constexpr float decode_scale(Format format, std::uint8_t code) {
  return format == Format::nvfp4 ? decode_element(Format::mxfp8, code)
                                 : std::bit_cast<float>(kernels::mx_scale_bits(code));
}

}  // namespace truetile
