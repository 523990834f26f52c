// Dropout of P. It has kernels of its own: one tile for each dim, with no clusters.
//
// The seed is a tensor that torch draws, so activation checkpoints, CUDA graphs and torch.compile
// need nothing special. Sixteen random words are the bit planes of 32 random numbers, and comparing
// those with the threshold gives a word of keep bits (DropoutParams::kept). That word covers two
// queries and 16 keys. The lanes of a warp draw the words for its 16 rows of a block, and each lane
// collects its own bits by shuffles. Every kernel therefore draws the same mask at the same cost,
// whether its rows are queries or keys, and wherever its blocks start.
#pragma once

#include "attention/dropout.hpp"
#include "core/fragment.cuh"

namespace truetile::kernels {

struct NoDropout {
  struct Kept {
    TT_DEVICE void keep(auto& /*probs*/) const {}

    TT_DEVICE void pass_back(auto& gradients, float /*gain*/, auto shift_at) const {
      gradients.for_each([&](float& value, int row, int index) { value += shift_at(row, index); });
    }
  };

  TT_DEVICE NoDropout(const auto&... /*place*/) {}

  template <int kColumns>
  TT_DEVICE Kept draw(int /*first_column*/) const {
    return {};
  }
};

template <bool kRowsAreKeys>
class Dropout {
 public:
  // Four bits of a word are for a thread's two rows in the two halves of a span.
  template <int kColumns>
  struct Kept {
    u32 words[ceil_div(kColumns, 64)] = {};

    TT_DEVICE bool at(int row, int index) const {
      const int half = index / 2 % 2;
      const int byte = kRowsAreKeys ? row + 2 * half : half + 2 * row;
      return words[index / 16] & 1U << 8 * byte + index / 4 % 4 * 2 + index % 2;
    }

    TT_DEVICE void keep(Accumulator<kColumns>& probs) const {
      Kept fresh = *this;  // or the bits that pass_back() took apart would each hold a register
      for (u32& word : fresh.words) ptx::pin(word);
      probs.for_each([&](float& prob, int row, int index) {
        if (!fresh.at(row, index)) prob = 0;
      });
    }

    // From dP after dropout to dP before it, plus the shifts.
    TT_DEVICE void pass_back(Accumulator<kColumns>& gradients, float gain, auto shift_at) const {
      gradients.for_each([&](float& value, int row, int index) {
        const float shift = shift_at(row, index);
        value = at(row, index) ? fmaf(value, gain, shift) : shift;
      });
    }
  };

  // `warp_row` is a multiple of 16. Rows and columns count from the start of the sequence.
  TT_DEVICE Dropout(const DropoutParams& params, int sequence, int head, int warp_row)
      : params_(params), sequence_(sequence), head_(head), warp_row_(warp_row) {}

  template <int kColumns>
  TT_DEVICE Kept<kColumns> draw(u32 first_column) const {
    constexpr int kSpans = kColumns / kSpan;
    const u32 lane = ptx::fresh_lane();
    const u64 seed = __ldg(params_.seed);
    // A block that starts inside a span reaches into one more.
    u32 drawn[kSpans / 4 + 1] = {};
#pragma unroll
    for (int round = 0; round <= kSpans / 4; ++round) {
      if (4 * round == kSpans && first_column % kSpan == 0) break;
      const u32 column = first_column + (kRowsAreKeys ? lane / 4 : 0);
      const u32 span = column / kSpan + 4 * round + lane % 4;
      drawn[round] =
          kRowsAreKeys
              ? params_.kept(seed, sequence_, head_, span * kSpan + column % 8, warp_row_ / kSpan)
              : params_.kept(seed, sequence_, head_, warp_row_ + lane / 4, span);
    }

    Kept<kColumns> kept;
#pragma unroll
    for (u32 odd = 0; odd <= kRowsAreKeys; ++odd) {
      const u32 column = fragment_column(lane) + odd;
      const u32 source = 4 * (kRowsAreKeys ? column : lane / 4);
      const u32 shift =
          kRowsAreKeys ? (first_column + column & 8) * 2 + lane / 4 : first_column % kSpan + column;
      u32 word = ptx::from_lane(drawn[0], source);
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const u32 next = ptx::from_lane(drawn[(span + 1) / 4], source + (span + 1) % 4);
        kept.words[span / 4] |= own_bits(word, next, shift) << span % 4 * 2 + odd;
        word = next;
      }
    }
    return kept;
  }

 private:
  static constexpr int kSpan = DropoutParams::kSpan;

  static TT_DEVICE u32 own_bits(u32 word, u32 next, u32 shift) {
    constexpr u32 kLowHalves = 0x5410;
    constexpr u32 kHighHalves = 0x7632;
    if constexpr (kRowsAreKeys) return __funnelshift_r(word, next, shift) & 0x01010101;
    return __byte_perm(__byte_perm(word, next, kLowHalves) >> shift,
                       __byte_perm(word, next, kHighHalves) >> shift, kLowHalves) &
           0x03030303;
  }

  const DropoutParams& params_;
  u32 sequence_;
  u32 head_;
  u32 warp_row_;
};

template <bool kOn, bool kRowsAreKeys = false>
using DropoutIf = conditional_t<kOn, Dropout<kRowsAreKeys>, NoDropout>;

}  // namespace truetile::kernels
