// The values that a thread quantises, as they lie in memory.
#pragma once

#include "common/scale_rules.hpp"
#include "common/team.cuh"
#include "ptx/math.cuh"
#include "ptx/narrow.cuh"

namespace truetile::kernels {

template <Element kElement>
struct alignas(16) Strip {
  static constexpr bool kWide = kElement == Element::float32;
  static constexpr int kWords = kWide ? kStripColumns : kStripColumns / 2;

  u32 words[kWords];

  // The other columns keep their zeros.
  TT_DEVICE void load_first(const char* address, int columns) {
#pragma unroll
    for (int i = 0; i < kStripColumns; ++i) {
      if (i >= columns) break;
      if constexpr (kWide) {
        words[i] = reinterpret_cast<const u32*>(address)[i];
      } else {
        words[i / 2] |= static_cast<u32>(reinterpret_cast<const u16*>(address)[i]) << (i % 2 * 16);
      }
    }
  }

  TT_DEVICE float operator[](int column) const {
    return value_in(words[kWide ? column : column / 2], column % 2);
  }

  // The bits of the largest magnitude as a float, or of a NaN.
  TT_DEVICE u32 largest_bits() const {
    u32 largest = words[0];
#pragma unroll
    for (int i = 1; i < kWords; ++i) largest = ptx::larger_magnitude<kElement>(largest, words[i]);
    if constexpr (!kWide) largest = ptx::larger_magnitude<kElement>(largest, largest << 16);
    return __float_as_uint(value_in(largest, 1)) & kNanBits;
  }

 private:
  static TT_DEVICE float value_in(u32 word, int half) {
    if constexpr (kWide) return __uint_as_float(word);
    if constexpr (kElement == Element::float16) return ptx::widen(word >> (half * 16), kElement);
    return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000);
  }
};

// A strip from each row of a team. What lies outside the matrix is zero.
template <Element kElement>
struct TeamStrips {
  Strip<kElement> strips[kTeamRows] = {};
  int columns;  // inside the matrix

  TT_DEVICE TeamStrips(const StripSource& source, const Team& team)
      : columns(columns_inside(source.columns, team.position() * kStripColumns, kStripColumns)) {
    const auto for_each_row = [&](auto load) {
      const char* const first = source.data + team.position() * sizeof(Strip<kElement>);
#pragma unroll
      for (int member = 0; member < kTeamRows; ++member) {
        if (columns == 0 || !team.has_values(member)) continue;
        load(strips[member], first + team.row_offset(member, source.row_bytes));
      }
    };
    if (source.aligned) {
      for_each_row([](Strip<kElement>& strip, const char* address) {
        strip = *reinterpret_cast<const Strip<kElement>*>(address);
      });
    } else {
      for_each_row(
          [&](Strip<kElement>& strip, const char* address) { strip.load_first(address, columns); });
    }
  }
};

}  // namespace truetile::kernels
