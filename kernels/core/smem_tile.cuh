// Shared memory, and the layout of a typed tile in it.
#pragma once

#include "core/fragment.cuh"
#include "ptx/tma.cuh"

namespace truetile::kernels {

template <class Shared>
TT_DEVICE Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// Columns of less than a byte have no address.
template <Element kElement>
  requires(bits_of(kElement) >= 8)
inline constexpr int kColumnBytes = bytes_of(kElement);

// A row-major tile, stored as panels side by side. Each is swizzled as TMA writes it and wgmma
// reads it, which also keeps ldmatrix free of bank conflicts. The swizzle repeats every eight rows,
// an atom. With `kAtomsApart` each atom has panels of its own, so one TMA copy fetches its rows
// whole.
template <Element kType, int kRowCount, int kColumns, bool kAtomsApart = false>
struct alignas(1024) SmemTile {
  static constexpr Element kElement = kType;
  static constexpr int kRows = kRowCount;
  static constexpr bool kByAtoms = kAtomsApart;
  static constexpr u32 kRowBytes = swizzle_bytes(bytes_of(kElement, kColumns));  // within a panel
  static constexpr int kPanelColumns = kRowBytes * 8 / bits_of(kElement);
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr u32 kPanelBytes = (kByAtoms ? 8 : kRows) * kRowBytes;
  static constexpr u32 kAtomBytes = (kByAtoms ? kPanels : 1) * 8 * kRowBytes;
  static constexpr u32 kBytes = kRows * kPanels * kRowBytes;
  static_assert(kRows % 16 == 0);

  u8 storage[kBytes];

  // The offset of (row, column) before swizzling.
  static constexpr u32 offset(int row, int column) {
    return column / kPanelColumns * kPanelBytes + row_offset(row) +
           column % kPanelColumns * kColumnBytes<kElement>;
  }

  static constexpr u32 row_offset(u32 row) {
    return kByAtoms ? row / 8 * kAtomBytes + row % 8 * kRowBytes : row * kRowBytes;
  }

  static constexpr u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & (kRowBytes - 16)); }

  TT_DEVICE u32 address() const { return ptx::shared_address(this); }

  // The address of an element, from which others in its row cost one instruction each.
  struct Place {
    u32 address;

    // Within a panel, `columns` must have no bits in common with the element's column.
    TT_DEVICE u32 further(u32 columns) const {
      return (address ^ columns % kPanelColumns * kColumnBytes<kElement>)+columns / kPanelColumns *
             kPanelBytes;
    }
  };

  // `column` lies in the first panel.
  TT_DEVICE Place place(u32 row, u32 column) const {
    Place place = {address() + swizzled(row_offset(row) + column * kColumnBytes<kElement>)};
    ptx::pin(place.address);
    return place;
  }

  // The address that this lane gives ldmatrix or stmatrix for 16 rows of 32 bytes at (row, column).
  TT_DEVICE u32 slice_address(int row, int column, int lane) const {
    const u32 start = offset(row + (lane & 15), (lane >> 4 & 1) * (mma_depth(kElement) / 2));
    return address() + offset(0, column - column % kPanelColumns) +
           (swizzled(start) ^ column % kPanelColumns * kColumnBytes<kElement>);
  }

  // The rest needs sm_90.
  template <int kClusterSize = 1>
  TT_DEVICE void load(const TensorMap& map, ptx::BoxCorner corner, ptx::Mbarrier& loaded) {
    loaded.arrive_expecting(kBytes);
    copy<kClusterSize>(map, corner, loaded);
  }

  // Into the L2 cache.
  static TT_DEVICE void prefetch(const TensorMap& map, ptx::BoxCorner corner) {
#pragma unroll
    for (corner.column = 0; corner.column < kColumns; corner.column += kPanelColumns)
      ptx::tma_prefetch(map, corner);
  }

  // A load whose bytes the barrier already expects. Each of `kClusterSize` CTAs fetches its share
  // of the rows for all of them.
  template <int kClusterSize = 1>
  TT_DEVICE void copy(const TensorMap& map, ptx::BoxCorner corner, ptx::Mbarrier& loaded) {
    const int first_row = kClusterSize == 1 ? 0 : ptx::cluster_rank() * (kRows / kClusterSize);
    corner.row += first_row;
#pragma unroll
    for (int column = 0; column < kColumns;
         column += kPanelColumns, corner.column += kPanelColumns) {
      const u32 destination = address() + offset(first_row, column);
      if constexpr (kClusterSize == 1) {
        ptx::tma_load(destination, map, corner, loaded);
      } else {
        ptx::tma_multicast<kClusterSize>(destination, map, corner, loaded);
      }
    }
  }

  // Writes the 16 rows that start at `row` from the warp's registers.
  TT_DEVICE void write(const Operand<kColumns>& operand, int row) {
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int slice = 0; slice < kColumns / kMmaDepth; ++slice) {
      ptx::store_matrices(slice_address(row, slice * kMmaDepth, lane), operand.slices[slice]);
    }
  }
};

}  // namespace truetile::kernels
