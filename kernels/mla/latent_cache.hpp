// Where the bytes of a token lie in a cache with one head. Layouts change with every model, so
// kernels take them as data. A token's first columns are e4m3 codes, which groups of columns scale.
// The others are wide: they are stored as they are.
#pragma once

#include "core/format.hpp"
#include "core/types.hpp"

namespace truetile::kernels {

inline constexpr int kMostScaleBytes = 16;  // of a token

struct TokenLayout {
  int code_columns = 0;  // attention takes 448 or 512, and then 64 wide ones
  int wide_columns = 0;
  Element wide = Element::bfloat16;
  int wide_offset = 0;               // in bytes, from the token's first code
  int group_shift = 0;               // a scale has 2^this columns, from 64 to 256
  Element scale = Element::float32;  // or e8m0
  int scale_bytes = 0;               // a multiple of 4
  float least_scale = 0;

  constexpr int columns() const { return code_columns + wide_columns; }

  // The power of two that brings a group's largest magnitude within e4m3's range.
  constexpr float scale_for(float largest) const {
    const float exact = largest / 448 > least_scale ? largest / 448 : least_scale;
    return __builtin_bit_cast(float, (__builtin_bit_cast(u32, exact) + 0x7fffff) & 0x7f800000);
  }

  // What is rounded to a code. Under the highest scale, a code of 256 would mean infinity.
  static constexpr float scaled(float value, float scale) {
    const float exact = value / scale;
    return scale != 0x1p120F ? exact : exact > 240 ? 240 : exact < -240 ? -240 : exact;
  }

  constexpr float read_scale(const u8* scales, int column) const {
    const int group = column >> group_shift;
    return scale == Element::float32 ? reinterpret_cast<const float*>(scales)[group]
                                     : __builtin_bit_cast(float, mx_scale_bits(scales[group]));
  }

  constexpr void write_scale(u8* scales, int column, float value) const {
    if (scale == Element::float32) {
      reinterpret_cast<float*>(scales)[column >> group_shift] = value;
    } else {
      scales[column >> group_shift] = static_cast<u8>(__builtin_bit_cast(u32, value) >> 23);
    }
  }
};

// How a kernel gets the scale of 64 columns without a branch: the word at `offset` among a token's
// scales is rotated left, and masked. e8m0's lowest code then gives 0, and its NaN infinity.
struct PanelScales {
  static constexpr int kPanels = 8;

  u32 offsets[kPanels] = {};
  u32 rotations[kPanels] = {};
  u32 mask = ~0U;

  static constexpr PanelScales of(const TokenLayout& layout) {
    const bool bytes = layout.scale != Element::float32;
    PanelScales found = {.mask = bytes ? 0x7f800000 : ~0U};
    for (int panel = 0; panel * 64 < layout.code_columns && panel < kPanels; ++panel) {
      const u32 byte = (panel * 64 >> layout.group_shift) * (bytes ? 1 : 4);
      found.offsets[panel] = byte & ~3U;
      found.rotations[panel] = bytes ? (23 - byte % 4 * 8) % 32 : 0;
    }
    return found;
  }
};

// Strides and offsets count bytes.
struct LatentCache : TokenLayout {
  u8* data = nullptr;
  i64 page_stride = 0;
  i64 slot_stride = 0;
  i64 first_scales = 0;  // in a page
  i64 scales_stride = 0;
  FastDivmod page_size = FastDivmod(1);
  u32 pool_slots = 0;
  PanelScales panel_scales = {};

  constexpr u8* row(i64 page, i64 slot) const {
    return data + page * page_stride + slot * slot_stride;
  }
  constexpr u8* scales(i64 page, i64 slot) const {
    return data + page * page_stride + first_scales + slot * scales_stride;
  }
};

}  // namespace truetile::kernels
