// The descriptors of tcgen05.mma, for host and device.
#pragma once

namespace tcgen05 {

using u32 = unsigned;
using u64 = unsigned long long;

// Which axis of an operand is contiguous: the one summed over, or the other.
enum class Major : u32 { k, mn };

// An operand in shared memory, as lines along its contiguous axis. They are cut into panels that
// are one swizzle wide, or 16 bytes without a swizzle.
struct SharedTile {
  Major major;
  u32 panel_row_bytes;    // 16, 32, 64 or 128
  u32 eight_lines_bytes;  // from a line to the eighth after it
  u32 panel_bytes;        // from a panel to the next

  constexpr u64 descriptor(u32 address) const {
    const bool swizzled = panel_row_bytes > 16;
    const bool swapped = !swizzled && major == Major::mn;
    // K never leaves a swizzled panel within one instruction.
    const u32 panels = swizzled && major == Major::k ? 16 : panel_bytes;
    const u64 leading = (swapped ? eight_lines_bytes : panels) / 16;
    const u64 stride = (swapped ? panels : eight_lines_bytes) / 16;
    const u64 mode = !swizzled ? 0 : panel_row_bytes == 128 ? 2 : panel_row_bytes == 64 ? 4 : 6;
    constexpr u64 kVersion = 1;
    return address % (1 << 18) / 16 | leading << 16 | stride << 32 | kVersion << 46 | mode << 61;
  }
};

enum class Element : u32 { float16, bfloat16, e4m3, e5m2, e2m1 };
enum class Scale : u32 { none, ue4m3, ue8m0 };

struct Operand {
  Element element;
  Major major = Major::k;
  u32 scale_byte = 0;  // the first of those in a column of tensor memory
};

// Into float32. `m` counts the rows of both CTAs of a pair.
struct Instruction {
  u32 m;
  u32 n;
  Operand a;
  Operand b;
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
  static constexpr u32 format_of(Operand operand) {
    return operand.element == Element::e2m1 ? 1 : static_cast<u32>(operand.element) % 2;
  }
};

}  // namespace tcgen05
