// What the host and all attention kernels agree on: the scores, the mask, and the residual.
#pragma once

#include "attention/bias.hpp"
#include "attention/dropout.hpp"
#include "core/params.hpp"
#include "core/schedule.hpp"
#include "core/types.hpp"
#include "mask/params.hpp"

namespace truetile::kernels {

// The factors that take q.k to a base-2 logit, for the steps that a kernel takes:
//   softcap: s = tanh(s * before_tanh)
//   ALiBi:   s = s * before_bias - slope * |position - key|
//   always:  logit = s * to_log2
struct ScoreParams {
  HeadTable slopes;
  bool softcap = false;
  bool biased = false;  // whether the ALiBi step is taken
  float before_tanh = 0;
  float before_bias = 0;
  float to_log2 = 0;  // positive in forward, so that it commutes with taking the maximum
};

// In what Q K^T is taken. 8 bits double its rate, while P V stays in 16: a P in e4m3 is off by 3%,
// and Hopper's sums of e4m3 products keep too few bits for a long row.
enum class KeyForm : int { wide, e4m3, int8 };

struct InputScales {
  HeadScale q;
  HeadScale k;
  HeadScale v;
};

inline constexpr int kDenseBias = 0;
inline constexpr int kRelativeBias = 1;

// All that a call has beside its band.
struct Masking {
  MaskElements elements;
  MaskIndex key_blocks;    // for each tile of queries
  MaskIndex query_blocks;  // for each tile of keys
  BiasTable biases[2];
  RowTable<float> levels;  // with a bias, for whole tiles of queries: see bias_levels.hpp
  const u32* missed_levels = nullptr;  // of a second forward, which does nothing if this is 0

  constexpr bool is_needless() const { return missed_levels != nullptr && *missed_levels == 0; }
  constexpr const MaskIndex& index(bool rows_are_keys) const {
    return rows_are_keys ? query_blocks : key_blocks;
  }
  constexpr bool has_mask() const { return key_blocks.data != nullptr; }
  constexpr bool has_bias(int which) const { return biases[which].data != nullptr; }
  constexpr bool has_bias() const { return has_bias(kDenseBias) || has_bias(kRelativeBias); }
};

// Backward needs dO . O more exactly than a 16-bit O gives it: where a few keys share a row, dS is
// a small difference from it. So forward keeps one more byte of each element, its residual.
//
// That byte is the eight bits of the float32 from the 16-bit type's last one down, rounded to the
// nearest. The bit that the two have in common tells which way the element was rounded.

// The place in a float32 of the residual's last bit.
constexpr int residual_shift(Element element) { return element == Element::bfloat16 ? 9 : 6; }

constexpr u8 residual_of(float value, Element element) {
  const u32 halves = __builtin_bit_cast(u32, value) >> (residual_shift(element) - 1);
  return static_cast<u8>((halves + 1) / 2);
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
