// Shared memory, and the layout of a tile of 16-bit elements in it.
#pragma once

#include "core/fragment.cuh"

namespace truetile::kernels {

template <class Shared>
TT_DEVICE Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// Stored as panels side by side, each swizzled as TMA writes it and wgmma reads it, which
// also keeps ldmatrix free of bank conflicts. With `kBanded`, every eight rows have panels of their
// own, so that one copy can fetch them whole.
template <int kRowCount, int kColumns, bool kBanded = false>
struct alignas(1024) SwizzledTile {
  static constexpr int kRows = kRowCount;
  static constexpr bool kInBands = kBanded;
  static constexpr int kPanelColumns = panel_columns(kColumns);
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr u32 kRowBytes = kPanelColumns * kElementBytes;
  static constexpr u32 kPanelBytes = (kInBands ? 8 : kRows) * kRowBytes;
  static constexpr u32 kBandBytes = (kInBands ? kPanels : 1) * 8 * kRowBytes;
  static constexpr u32 kBytes = kRows * kColumns * kElementBytes;
  static_assert(kRows % 16 == 0 && kColumns % kPanelColumns == 0);

  u16 elements[kRows * kColumns];

  // The offset of (row, column) before swizzling.
  static constexpr u32 offset(int row, int column) {
    return column / kPanelColumns * kPanelBytes + row_offset(row) +
           column % kPanelColumns * kElementBytes;
  }

  static constexpr u32 row_offset(u32 row) {
    return kInBands ? row / 8 * kBandBytes + row % 8 * kRowBytes : row * kRowBytes;
  }

  static constexpr u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & (kRowBytes - 16)); }

  TT_DEVICE u32 address() const { return ptx::shared_address(this); }

  // The address of an element, from which others in its row cost one instruction each.
  struct Place {
    u32 address;

    // Within a panel, `columns` must have no bits in common with the element's column.
    TT_DEVICE u32 further(u32 columns) const {
      return (address ^ columns % kPanelColumns * kElementBytes) +
             columns / kPanelColumns * kPanelBytes;
    }
  };

  // `column` lies in the first panel.
  TT_DEVICE Place place(u32 row, u32 column) const {
    Place place = {address() + swizzled(row_offset(row) + column * kElementBytes)};
    ptx::pin(place.address);
    return place;
  }

  // The address that this lane gives ldmatrix or stmatrix for the 16x16 slice at (row, column).
  TT_DEVICE u32 slice_address(int row, int column, int lane) const {
    const u32 start = offset(row + (lane & 15), (lane >> 4 & 1) * 8);
    return address() + offset(0, column - column % kPanelColumns) +
           (swizzled(start) ^ column % kPanelColumns * kElementBytes);
  }
};

}  // namespace truetile::kernels
