// Quantises to any block-scaled format in one pass over the values.
#pragma once

#include "common/minifloats.cuh"
#include "common/strip.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

template <Element kElement>
class Quantize {
 public:
  static TT_DEVICE void run(const QuantizeParams& params) {
    const Team team(params.grid, thread_in_grid());
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (thread_in_grid() >= params.grid.threads) return;

    const TeamStrips<kElement> values(params.source, team);
    with_format(params.format, [&]<Format kFormat>() { quantize<kFormat>(params, team, values); });
  }

 private:
  struct Scale {
    u8 code;
    float multiplier;  // from values to elements
  };

  template <Format kFormat>
  struct alignas(kStripColumns / elements_per_byte(kFormat)) Codes {
    static constexpr int kWords = kStripColumns / elements_per_byte(kFormat) / 4;

    u32 words[kWords];

    TT_DEVICE void store_first(u8* address, int columns) const {
#pragma unroll
      for (int i = 0; i < 4 * kWords; ++i) {
        if (i * elements_per_byte(kFormat) < columns) address[i] = words[i / 4] >> (i % 4 * 8);
      }
    }
  };

  template <Format kFormat>
  static TT_DEVICE void quantize(const QuantizeParams& params, const Team& team,
                                 const TeamStrips<kElement>& values) {
    constexpr int kBlockStrips = block_size(kFormat) / kStripColumns;
    const u64 position = team.position();
    const i64 row_bytes = static_cast<u64>(params.source.columns) / elements_per_byte(kFormat);
    const float global_scale = kFormat == Format::nvfp4 ? *params.global_scale : 1;
#pragma unroll
    for (int member = 0; member < kTeamRows; ++member) {
      const Strip<kElement>& strip = values.strips[member];
      u32 largest = strip.largest_bits();
      if constexpr (kBlockStrips == 2) largest = max(largest, ptx::exchange(largest, 1));

      Scale scale = {};  // that of padding
      if (values.columns > 0 && team.has_values(member)) {
        scale = choose_scale<kFormat>(largest, params.round_up, global_scale);
        const Codes<kFormat> codes = encode<kFormat>(strip, scale.multiplier);
        u8* const out = params.data + position * sizeof(codes) + team.row_offset(member, row_bytes);
        if (params.data_aligned) {
          *reinterpret_cast<Codes<kFormat>*>(out) = codes;
        } else {
          codes.store_first(out, values.columns);
        }
      }
      const i64 scale_offset = team.scale_offset(member, position / kBlockStrips, params.layout);
      if (position % kBlockStrips == 0 && team.has_scales(member)) {
        params.scales[scale_offset] = scale.code;
      }
    }
  }

  template <Format kFormat>
  static TT_DEVICE Scale choose_scale(u32 largest_bits, bool round_up, float global_scale) {
    if constexpr (kFormat == Format::nvfp4) {
      const u8 code = ptx::to_e4m3x4({nvfp4_scale(__uint_as_float(largest_bits), global_scale)});
      return {code, nvfp4_multiplier(from_e4m3(code), global_scale)};
    } else {
      constexpr Minifloat kType = element_type(kFormat);
      const u32 code = mx_scale(largest_bits, kType, round_up);
      return {static_cast<u8>(code), __uint_as_float(mx_multiplier_bits(code))};
    }
  }

  template <Format kFormat>
  static TT_DEVICE Codes<kFormat> encode(const Strip<kElement>& strip, float multiplier) {
    const auto element = [&](int column) { return strip[column] * multiplier; };
    const auto pair = [&](int index) {
      if constexpr (kFormat == Format::mxfp4 && kElement == Element::bfloat16) {
        // A power of two scales exactly, but for what becomes zero anyway.
        return ptx::multiply_bf16x2(strip.words[index],
                                    ptx::pick_bytes(__float_as_uint(multiplier), 0, 0x3232));
      } else {
        return to_bf16x2_odd(element(2 * index), element(2 * index + 1));
      }
    };
    Codes<kFormat> codes;
#pragma unroll
    for (int word = 0; word < Codes<kFormat>::kWords; ++word) {
      const int i = 4 * word;
      if constexpr (is_fp4(kFormat)) {
        codes.words[word] = to_e2m1x8(pair(i), pair(i + 1), pair(i + 2), pair(i + 3));
      } else {
        const float4 four = {element(i), element(i + 1), element(i + 2), element(i + 3)};
        codes.words[word] = kFormat == Format::mxfp8 ? ptx::to_e4m3x4(four) : ptx::to_e5m2x4(four);
      }
    }
    return codes;
  }
};

}  // namespace truetile::kernels
