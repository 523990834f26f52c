// Conversions of the 8-bit and 4-bit formats. They give the same bits as src/base/minifloats.hpp.
#pragma once

#include "core/format.hpp"
#include "core/repacked.cuh"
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
  return info_of(format).scale == Element::float8_e4m3 ? from_e4m3(code)
                                                       : __uint_as_float(mx_scale_bits(code));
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

// From codes and scales to pairs of bfloat16, exactly wherever bfloat16 has the range.

inline constexpr u32 kExponentOnes = 0x00800080;  // a 1 in both exponent fields of a pair

TT_DEVICE float2 pair_to_floats(u32 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

TT_DEVICE float2 halves_to_floats(u32 pair) {
  return {ptx::widen(ptx::half_of(pair, 0), Element::float16),
          ptx::widen(ptx::half_of(pair, 1), Element::float16)};
}

TT_DEVICE u32 truncate_to_pair(float2 floats) {
  return ptx::pick_bytes(__float_as_uint(floats.x), __float_as_uint(floats.y), 0x7632);
}

template <Element kElement>
TT_DEVICE u32 e4m3x2_to_pair(u16 codes) {
  const u32 halves = ptx::e4m3x2_to_f16x2(codes);
  return kElement == Element::float16 ? halves : truncate_to_pair(halves_to_floats(halves));
}

TT_DEVICE u32 in_both_halves(float value) {
  const u16 truncated = ptx::half_of(__float_as_uint(value), 1);
  return ptx::pair_of(truncated, truncated);
}

// Eight consecutive values. Pair i holds values 2i and 2i + 1, or if interleaved, i and i + 4.
struct Octet {
  u32 pairs[4];

  // From a row of 16-bit values in global memory.
  static TT_DEVICE Octet at(const u8* row, u32 column) {
    return __builtin_bit_cast(Octet, reinterpret_cast<const uint4*>(row)[column / 8]);
  }

  // float16 has three bits more than bfloat16. This cuts such values to bfloat16, and returns what
  // was cut off, exactly.
  TT_DEVICE Octet split_float16() {
    const auto minus = [](float whole, float part) { return whole == part ? 0 : whole - part; };
    Octet rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 whole = halves_to_floats(pairs[i]);
      pairs[i] = truncate_to_pair(whole);
      const float2 part = pair_to_floats(pairs[i]);
      rest.pairs[i] = truncate_to_pair({minus(whole.x, part.x), minus(whole.y, part.y)});
    }
    return rest;
  }

  TT_DEVICE Octet interleaved() const {
    return {
        {ptx::pick_bytes(pairs[0], pairs[2], 0x5410), ptx::pick_bytes(pairs[0], pairs[2], 0x7632),
         ptx::pick_bytes(pairs[1], pairs[3], 0x5410), ptx::pick_bytes(pairs[1], pairs[3], 0x7632)}};
  }

  TT_DEVICE Octet deinterleaved() const {
    return {
        {ptx::pick_bytes(pairs[0], pairs[1], 0x5410), ptx::pick_bytes(pairs[2], pairs[3], 0x5410),
         ptx::pick_bytes(pairs[0], pairs[1], 0x7632), ptx::pick_bytes(pairs[2], pairs[3], 0x7632)}};
  }

  TT_DEVICE Octet times(u32 factors) const {
    Octet products;
#pragma unroll
    for (int i = 0; i < 4; ++i) products.pairs[i] = ptx::multiply_bf16x2(pairs[i], factors);
    return products;
  }
};

// Of a power of two from 2^-126 to 2^126.
TT_DEVICE float inverse_of_power(float power) {
  return __uint_as_float((254 << 23) - __float_as_uint(power));
}

// A float32 scale does not fit into bfloat16. Its power of two goes into the elements, whose sums
// then overflow only where the true ones do. The rest multiplies those sums.
struct FloatScale {
  float value;

  // Within these limits every product with an E4M3 code is a normal bfloat16.
  TT_DEVICE float power() const {
    return fminf(fmaxf(__uint_as_float(__float_as_uint(value) & kInfinityBits), 0x1p-117F),
                 0x1p119F);
  }

  TT_DEVICE float rest() const { return value * inverse_of_power(power()); }
};

template <Format kFormat>
struct Decoder {
  static constexpr bool kInterleaves = is_fp4(kFormat);          // the order that costs it least
  static constexpr int kWords = 2 / elements_per_byte(kFormat);  // the codes of an octet

  // NVFP4 values may come out times a `gain`, which is a power of two from 2^-108 on. This is the
  // largest that leaves their scale room for kTinyFactor.
  static constexpr float kMostGain = kFormat == Format::nvfp4 ? 0x1p-8F : 1;

  // The scale in both halves. A float32 scale is given by its bits, and only its power() is taken.
  static TT_DEVICE u32 scale(u32 byte, float gain = 1) {
    if constexpr (has_float_scales(kFormat)) {
      return in_both_halves(FloatScale{__uint_as_float(byte)}.power());
    } else if constexpr (kFormat == Format::nvfp4) {
      return in_both_halves(from_e4m3(byte) * gain);
    } else {
      // The byte is the exponent field, but 0 is the subnormal 2^-127, and 255 is NaN: Inf * 0.
      const u32 powers = ::max(byte * kExponentOnes, kExponentOnes / 2);
      return ptx::fma_bf16x2(powers, 0, powers);
    }
  }

  // Of two MX scales, each in the low byte of a half.
  static TT_DEVICE u32 two_scales(u32 bytes) {
    const u32 powers = ptx::max_u16x2(bytes << 7, kExponentOnes / 2);
    return ptx::fma_bf16x2(powers, 0, powers);
  }

  static TT_DEVICE u32 unscaled_pair(u32 codes) { return truncate_to_pair(floats_of(codes, 0)); }

  template <bool kInterleaved = kInterleaves>
  static TT_DEVICE Octet octet(const u32* codes, u32 scale) {
    return unscaled_octet<kInterleaved>(codes).times(scale);
  }

  template <bool kInterleaved = kInterleaves>
  static TT_DEVICE Octet unscaled_octet(const u32* codes) {
    if constexpr (is_fp4(kFormat)) {
      const Octet values = tiny_octet(codes[0]).times(kTinyFactor);
      return kInterleaved ? values : values.deinterleaved();
    } else {
      float values[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 floats = floats_of(codes[i / 2], i % 2);
        values[2 * i] = floats.x;
        values[2 * i + 1] = floats.y;
      }
      Octet unscaled;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        unscaled.pairs[i] = kInterleaved ? truncate_to_pair({values[i], values[i + 4]})
                                         : truncate_to_pair({values[2 * i], values[2 * i + 1]});
      }
      return unscaled;
    }
  }

  // Codes that are only shifted into a bfloat16 come out tiny, by this factor: a magnitude goes to
  // the low end of the exponent, where subnormal codes become subnormal numbers.
  static constexpr int kTinyPower = is_fp4(kFormat) ? 126 : 120;
  static constexpr u32 kTinyFactor = (127 + kTinyPower) * kExponentOnes;

  // A scale may have room for that factor, which saves a multiplication. An MX scale whose byte is
  // at most 128 does, and any NVFP4 scale.
  static TT_DEVICE u32 quick_scale(u32 byte, float gain) {
    return kFormat == Format::nvfp4 ? scale(byte, gain * 0x1p126F)
                                    : (byte + kTinyPower) * kExponentOnes;
  }

  static TT_DEVICE u32 quick_scales(u32 bytes, float gain) {
    if (kFormat != Format::nvfp4) return (bytes << 7) + kTinyPower * kExponentOnes;
    const u32 halves = ptx::e4m3x2_to_f16x2(ptx::pick_bytes(bytes, 0, 0x20));
    return ptx::multiply_bf16x2(truncate_to_pair(halves_to_floats(halves)),
                                in_both_halves(gain * 0x1p126F));
  }

  // Eight FP4 values, interleaved. A magnitude goes six bits further from its sign, and the two
  // codes of a byte can make that move together.
  static TT_DEVICE Octet tiny_octet(u32 codes) {
    constexpr u32 kSigns = 0x88008800;
    const u32 low = ptx::pick_bits(kSigns, codes << 8, codes << 2);
    const u32 high = ptx::pick_bits(kSigns, codes, codes >> 6);
    return {{low << 4 & kTinyBits, low & kTinyBits, high << 4 & kTinyBits, high & kTinyBits}};
  }

  // The same in their own order. Each half gets a code, and then two copies of it.
  static TT_DEVICE Octet tiny_pairs(u32 codes) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 pair =
          ptx::pick_bytes(codes & 0x0f0f0f0f, codes >> 4 & 0x0f0f0f0f, 0x8480 + 0x101 * i);
      octet.pairs[i] = pair * 0x1040 & kTinyBits;
    }
    return octet;
  }

  // Eight E4M3 values in their own order, none of which is NaN.
  static TT_DEVICE Octet tiny_octet(u32 first, u32 second) {
    const auto pair = [](u32 codes, u32 picks) {
      return ptx::pick_bytes(codes, 0, picks) << 4 & kTinyBits;
    };
    return {{pair(first, 0x9180), pair(first, 0xb3a2), pair(second, 0x9180), pair(second, 0xb3a2)}};
  }

 private:
  static constexpr u32 kTinyBits = is_fp4(kFormat) ? 0x81c081c0 : 0x87f087f0;

  // Of half a word of FP8. The way through float16 and float32 makes five instructions a pair, and
  // keeps NaN and infinity. Shifting bits and testing for those takes more.
  static TT_DEVICE float2 floats_of(u32 word, int half) {
    return halves_to_floats(info_of(kFormat).element == Element::float8_e4m3
                                ? ptx::e4m3x2_to_f16x2(ptx::half_of(word, half))
                                : ptx::pick_bytes(word, 0, half == 0 ? 0x1404 : 0x3424));
  }
};

// The codes of `kOctets` consecutive octets of a row, fetched from global memory in one load.
template <Format kFormat, int kOctets>
struct alignas(4 * kOctets * Decoder<kFormat>::kWords) Codes {
  u32 words[kOctets][Decoder<kFormat>::kWords];

  // They will not be read again, and should not push others out of the L2 cache.
  static TT_DEVICE Codes streamed(const u8* row, u32 column) {
    const u8* const address = row + column / elements_per_byte(kFormat);
    const auto load = [&]<class Word>() {
      return __builtin_bit_cast(Codes, __ldcs(reinterpret_cast<const Word*>(address)));
    };
    if constexpr (sizeof(Codes) == 16) return load.template operator()<uint4>();
    if constexpr (sizeof(Codes) == 8) return load.template operator()<uint2>();
    if constexpr (sizeof(Codes) == 4) return load.template operator()<u32>();
  }

  // The same from repacked codes, for two octets.
  static TT_DEVICE Codes from_repacked(const u8* row, u32 column) {
    const u32 vector = column / elements_per_byte(kFormat) / kRepackedBytes;
    const CodeWords plain =
        __builtin_bit_cast(CodeWords, __ldcs(reinterpret_cast<const uint4*>(row) + vector))
            .template plain<is_fp4(kFormat)>();
    if constexpr (is_fp4(kFormat)) {
      const bool second = column % 32 != 0;
      return {
          {{second ? plain.words[2] : plain.words[0]}, {second ? plain.words[3] : plain.words[1]}}};
    } else {
      return __builtin_bit_cast(Codes, plain);
    }
  }

  TT_DEVICE Octet decode(int octet, u32 scale, bool interleaved = false) const {
    return interleaved ? Decoder<kFormat>::template octet<true>(words[octet], scale)
                       : Decoder<kFormat>::template octet<false>(words[octet], scale);
  }
};

}  // namespace truetile::kernels
