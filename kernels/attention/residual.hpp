// Backward needs dO . O more exactly than a 16-bit O gives it: where a few keys share a row, dS is
// a small difference from it. So forward keeps one more byte of each element, its residual.
//
// That byte is the eight bits of the float32 from the 16-bit type's last one down. The bit that the
// two have in common tells which way the element was rounded, even at a tie.
#pragma once

#include "core/types.hpp"

namespace truetile::kernels {

// The place in a float32 of the residual's last bit.
constexpr int residual_shift(Element element) { return element == Element::bfloat16 ? 9 : 6; }

constexpr u8 residual_of(float value, Element element) {
  return static_cast<u8>(__builtin_bit_cast(u32, value) >> residual_shift(element));
}

// The residual is the top byte of `word`, whose other bytes are 0.
constexpr float with_residual(float rounded, u32 word, Element element) {
  const int gap = 24 - residual_shift(element);
  const auto bits = __builtin_bit_cast(u32, rounded);
  const auto whole =
      __builtin_bit_cast(float, bits + (static_cast<int>(word - (bits << gap)) >> gap));
  return whole == whole ? whole : rounded;  // past 0 and infinity lie the bits of NaN
}

}  // namespace truetile::kernels
