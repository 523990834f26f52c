// The descriptors of tcgen05.mma, for host and device.
#pragma once

#include "core/types.hpp"

namespace truetile::kernels::sm100 {

// Which axis of an operand is contiguous: the one summed over, or the other.
enum class Major : u32 { k, mn };

// An operand in shared memory, as lines along its contiguous axis. They are cut into panels that
// are one swizzle wide, or 16 bytes without a swizzle.
struct SharedTile {
  Major major;
  u32 panel_row_bytes;    // 16, 32, 64 or 128
  u32 eight_lines_bytes;  // from a line to the eighth after it
  u32 panel_bytes;        // from a panel to the next

  // Of the part that starts `offset` bytes into the tile. Only the low word depends on those two.
  constexpr u64 descriptor(u32 address, u32 offset = 0) const {
    const bool swizzled = panel_row_bytes > 16;
    const bool swapped = !swizzled && major == Major::mn;
    // K never leaves a swizzled panel within one instruction.
    const u32 panels = swizzled && major == Major::k ? 16 : panel_bytes;
    const u32 leading = (swapped ? eight_lines_bytes : panels) / 16;
    const u64 stride = (swapped ? panels : eight_lines_bytes) / 16;
    const u64 mode = !swizzled ? 0 : panel_row_bytes == 128 ? 2 : panel_row_bytes == 64 ? 4 : 6;
    constexpr u64 kVersion = 1;
    const u32 low = address % (1 << 18) / 16 + (offset / 16 + (leading << 16));
    return low | stride << 32 | kVersion << 46 | mode << 61;
  }
};

enum class Scale : u32 { none, ue4m3, ue8m0 };

struct OperandFormat {
  Element element;
  Major major = Major::k;
  u32 scale_byte = 0;  // the first of those in a column of tensor memory
};

// Into float32. `m` counts the rows of both CTAs of a pair.
struct Instruction {
  u32 m;
  u32 n;
  OperandFormat a;
  OperandFormat b;
  Scale scale = Scale::none;

  constexpr u32 descriptor() const {
    constexpr u32 kFloat32 = 1;
    const u32 scales = scale == Scale::none ? kFloat32 << 4
                                            : b.scale_byte << 4 | u32{scale == Scale::ue8m0} << 23 |
                                                  a.scale_byte << 29;
    return scales | format_of(a) << 7 | format_of(b) << 10 | static_cast<u32>(a.major) << 15 |
           static_cast<u32>(b.major) << 16 | n / 8 << 17 | m / 16 << 24;
  }

 private:
  // Each kind of instruction numbers its own elements.
  static constexpr u32 format_of(OperandFormat operand) {
    return operand.element == Element::float16 || operand.element == Element::float8_e4m3 ? 0 : 1;
  }
};

}  // namespace truetile::kernels::sm100
