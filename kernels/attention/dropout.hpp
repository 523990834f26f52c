// Which elements of P dropout keeps, for host and device. That depends on the seed, the sequence,
// the head and the two positions, and not on a kernel's tiles.
#pragma once

#include "core/types.hpp"

namespace truetile::kernels {

struct PhiloxBlock {
  u32 words[4];
};

// Philox 4x32 with 7 rounds, the fewest that pass BigCrush (Salmon et al., 2011).
constexpr PhiloxBlock philox(PhiloxBlock counter, u64 key) {
  constexpr u32 kRounds = 7;
  for (u32 round = 0; round < kRounds; ++round) {
    const auto [a, b, c, d] = counter.words;
    const u64 left = u64{a} * 0xD2511F53U;
    const u64 right = u64{c} * 0xCD9E8D57U;
    const u32 low_key = static_cast<u32>(key) + round * 0x9E3779B9U;
    const u32 high_key = static_cast<u32>(key >> 32) + round * 0xBB67AE85U;
    counter = {{static_cast<u32>(right >> 32) ^ b ^ low_key, static_cast<u32>(right),
                static_cast<u32>(left >> 32) ^ d ^ high_key, static_cast<u32>(left)}};
  }
  return counter;
}

// An element is kept if its 16 random bits are not below a threshold. 32 elements are compared at
// once, a bit at a time, which costs one instruction for each random word.
struct DropoutParams {
  static constexpr int kBits = 16;
  static constexpr int kSpan = 16;  // the keys of a word

  const u64* seed = nullptr;
  float gain = 1;                      // of the elements that are kept
  u32 zeros_of_threshold[kBits] = {};  // each bit, from the lowest, inverted and spread over a word

  static constexpr DropoutParams of(double probability) {
    DropoutParams params = {.gain = static_cast<float>(1 / (1 - probability))};
    const int doubled = static_cast<int>(probability * (2 << kBits));
    const int threshold = min((doubled + 1) / 2, (1 << kBits) - 1);
    for (int bit = 0; bit < kBits; ++bit)
      params.zeros_of_threshold[bit] = (threshold >> bit & 1) - 1;
    return params;
  }

  // Bit j stands for key 16 * span + j. The low half is for `query`, whose bit 3 is clear, and the
  // high half for query + 8, as in the fragments of the tensor cores.
  constexpr u32 kept(u64 key, u32 sequence, u32 head, u32 query, u32 span) const {
    u32 not_below = ~0U;
    for (u32 block = 0; block < kBits / 4; ++block) {
      const PhiloxBlock random = philox({{query, sequence, 4 * span + block, head}}, key);
      for (int i = 0; i < 4; ++i) {
        const u32 zero = zeros_of_threshold[4 * block + i];
        not_below = (not_below & random.words[i]) | (zero & (not_below | random.words[i]));
      }
    }
    return not_below;
  }
};

}  // namespace truetile::kernels
