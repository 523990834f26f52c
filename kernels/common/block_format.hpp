// The block-scaled formats and where their scales lie, for host and device.
#pragma once

#include "common/types.hpp"

namespace truetile::kernels {

enum class Format : int { mxfp8, mxfp8_e5m2, mxfp4, nvfp4 };

inline constexpr Format kFormats[] = {Format::mxfp8, Format::mxfp8_e5m2, Format::mxfp4,
                                      Format::nvfp4};

constexpr bool is_fp4(Format format) { return format == Format::mxfp4 || format == Format::nvfp4; }
constexpr int elements_per_byte(Format format) { return is_fp4(format) ? 2 : 1; }
constexpr int block_size(Format format) { return format == Format::nvfp4 ? 16 : 32; }

// Swizzled scales come in tiles of this many rows and blocks.
inline constexpr int kSwizzleRows = 128;
inline constexpr int kSwizzleBlocks = 4;

struct ScaleLayout {
  i64 row_bytes;  // if swizzled, the padded count of blocks
  bool swizzled;

  constexpr i64 row_offset(i64 row) const {
    const int place = swizzled ? static_cast<int>(row & (kSwizzleRows - 1)) : 0;
    return (row - place) * row_bytes + ((place & 31) * 16 + (place >> 5) * kSwizzleBlocks);
  }

  // A row's scales are contiguous in groups of kSwizzleBlocks, which lie this far apart.
  constexpr int group_bytes() const { return kSwizzleBlocks * (swizzled ? kSwizzleRows : 1); }

  constexpr i64 offset(i64 row, i64 block) const {
    return row_offset(row) + (block >> 2) * group_bytes() + (block & 3);
  }
};

// A quantised matrix whose rows are contiguous.
struct BlockMatrix {
  const u8* data;
  i64 row_bytes;
  const u8* scales;
  ScaleLayout layout;
  Format format;
  u32 cut_scale_word = 1;  // the low bits of the address of a word that the scales end inside

  constexpr u8 scale(i64 row, i64 block) const { return scales[layout.offset(row, block)]; }
};

}  // namespace truetile::kernels
