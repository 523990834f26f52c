// Tiles of 16-bit elements in shared memory, and their products.
#pragma once

#include "common/fragment.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace truetile::kernels::sm90 {

// Stored as panels side by side, each swizzled as TMA writes it and wgmma reads it. With
// `kInBands`, every eight rows have panels of their own, so that one copy can fetch them whole.
template <int kRowCount, int kColumns, bool kBanded = false>
struct alignas(1024) SharedTile {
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
    TT_DEVICE u32 further(int columns) const {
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

  TT_DEVICE ptx::Descriptor descriptor() const {
    return ptx::Descriptor::of(address(), kRowBytes, kBandBytes, kPanelBytes);
  }

  // The address that this lane gives ldmatrix or stmatrix for the 16x16 slice at (row, column).
  TT_DEVICE u32 slice_address(int row, int column, int lane) const {
    const u32 start = offset(row + (lane & 15), (lane >> 4 & 1) * 8);
    return address() + offset(0, column - column % kPanelColumns) +
           (swizzled(start) ^ column % kPanelColumns * kElementBytes);
  }

  template <int kBlocks = 1>
  TT_DEVICE void load(const TensorMap& map, ptx::BoxCorner corner, ptx::Mbarrier& loaded) {
    loaded.arrive_expecting(kBytes);
    copy<kBlocks>(map, corner, loaded);
  }

  // A load whose bytes the barrier already expects. Each of `kBlocks` blocks fetches its share of
  // the rows for all of them.
  template <int kBlocks = 1>
  TT_DEVICE void copy(const TensorMap& map, ptx::BoxCorner corner, ptx::Mbarrier& loaded) {
    const int first_row = kBlocks == 1 ? 0 : ptx::cluster_rank() * (kRows / kBlocks);
    corner.row += first_row;
#pragma unroll
    for (corner.column = 0; corner.column < kColumns; corner.column += kPanelColumns) {
      const u32 destination = address() + offset(first_row, corner.column);
      if constexpr (kBlocks == 1) {
        ptx::tma_load(destination, map, corner, loaded);
      } else {
        ptx::tma_multicast<kBlocks>(destination, map, corner, loaded);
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

// A warpgroup's left operand for a whole tile of work. Its first `kHeld` columns are kept in
// registers, which spares shared memory's bandwidth.
template <int kDepth, int kHeld>
struct Resident {
  const SharedTile<kWarpgroupRows, kDepth>& tile;
  Operand<larger(kHeld, kMmaDepth)> held;

  TT_DEVICE Resident(const SharedTile<kWarpgroupRows, kDepth>& tile, int warp_row) : tile(tile) {
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int k = 0; k < kHeld; k += kMmaDepth) {
      ptx::load_matrices(held.slices[k / kMmaDepth], tile.slice_address(warp_row, k, lane));
    }
  }
};

// Starts d = a * b^T, or d += a * b^T, as one wgmma group.
template <Element kElement, bool kAdds = false, int kN, int kDepth, int kHeld>
TT_DEVICE void start_product_transposed(Accumulator<kN>& d, const Resident<kDepth, kHeld>& a,
                                        const SharedTile<kN, kDepth>& b) {
  const auto multiply = [&](const auto& slice, int k) {
    ptx::Wgmma<kN, kElement>::template run<ptx::Major::k>(
        d.values, slice, b.descriptor() + b.offset(0, k), kAdds || k > 0);
  };
  if constexpr (kAdds) ptx::pin(d.values);
  ptx::wgmma_fence();
  if constexpr (kHeld > 0) {
#pragma unroll
    for (int k = 0; k < kHeld; k += kMmaDepth) multiply(a.held.slices[k / kMmaDepth], k);
  }
#pragma unroll
  for (int k = kHeld; k < kDepth; k += kMmaDepth) {
    multiply(a.tile.descriptor() + a.tile.offset(0, k), k);
  }
  ptx::wgmma_commit();
}

// Starts d += a * b, or with Major::k d += a * b^T, as one wgmma group.
template <Element kElement, ptx::Major kMajor = ptx::Major::mn, int kN, int kDepth, class Tile>
TT_DEVICE void start_accumulating(Accumulator<kN>& d, Operand<kDepth>& a, const Tile& b) {
  constexpr bool kTransposed = kMajor == ptx::Major::k;
  const SharedTile<kTransposed ? kN : kDepth, kTransposed ? kDepth : kN>& tile = b;
  ptx::pin(d.values);
  ptx::pin(a.slices);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaDepth) {
    const u32 offset = kTransposed ? tile.offset(0, k) : tile.offset(k, 0);
    ptx::Wgmma<kN, kElement>::template run<kMajor>(d.values, a.slices[k / kMmaDepth],
                                                   tile.descriptor() + offset, true);
  }
  ptx::wgmma_commit();
}

// The same in two halves of N. ptxas refuses an instruction with more operands than a thread has
// registers at launch, which is 128 in a block of four warpgroups.
template <Element kElement, int kN, int kDepth>
TT_DEVICE void start_accumulating_in_halves(Accumulator<kN>& d, Operand<kDepth>& a,
                                            const SharedTile<kDepth, kN>& b) {
  auto& halves = reinterpret_cast<float (&)[2][kN / 4]>(d.values);
  ptx::pin(d.values);
  ptx::pin(a.slices);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 2 * kDepth / kMmaDepth; ++i) {
    ptx::Wgmma<kN / 2, kElement>::template run<ptx::Major::mn>(
        halves[i % 2], a.slices[i / 2],
        b.descriptor() + b.offset(i / 2 * kMmaDepth, i % 2 * kN / 2), true);
  }
  ptx::wgmma_commit();
}

// Waits for the product that writes `d`, after which `kLater` more were started.
template <int kLater, int kN>
TT_DEVICE void finish_product(Accumulator<kN>& d) {
  ptx::wgmma_wait<kLater>();
  ptx::pin(d.values);
}

// The same for start_accumulating(), which needs `a` unchanged until now.
template <int kLater, int kN, int kDepth>
TT_DEVICE void finish_product(Accumulator<kN>& d, Operand<kDepth>& a) {
  finish_product<kLater>(d);
  ptx::pin(a.slices);
}

}  // namespace truetile::kernels::sm90
