// Tiles of 16-bit elements in shared memory, and their products.
#pragma once

#include "common/swizzled_tile.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace truetile::kernels::sm90 {

template <int kRows, int kColumns, bool kInBands = false>
struct SharedTile : SwizzledTile<kRows, kColumns, kInBands> {
  using Layout = SwizzledTile<kRows, kColumns, kInBands>;
  using Layout::address, Layout::offset, Layout::slice_address;
  using Layout::kBandBytes, Layout::kBytes, Layout::kPanelBytes, Layout::kPanelColumns,
      Layout::kRowBytes;

  TT_DEVICE ptx::Descriptor descriptor() const {
    return ptx::Descriptor::of(address(), kRowBytes, kBandBytes, kPanelBytes);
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
