// Tiles of 16-bit elements in shared memory, and their products.
#pragma once

#include "core/fragment.cuh"
#include "core/params.hpp"
#include "core/smem_tile.cuh"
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
  Operand<max(kHeld, kMmaDepth)> held;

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

// How a warp writes its 16 rows of results, without waiting for another warp.

// Through the warp's own staging panels and TMA, which clips at the tensor's edges and lets the
// warp go on at once. With fewer staging panels than the rows need, they are reused.
template <int kColumns, int kPanelColumns, int kBuffers>
TT_DEVICE void store_staged(const Operand<kColumns>& rows,
                            SharedTile<kWarpRows, kPanelColumns> (&staging)[kBuffers],
                            const TensorMap& map, ptx::BoxCorner corner) {
  const int lane = ptx::fresh_lane();
#pragma unroll
  for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
    if (panel == 0) ptx::wait_for_store_reads<0>();
    if (panel >= kBuffers) ptx::wait_for_store_reads<kBuffers - 1>();
    __syncwarp();
    auto& buffer = staging[panel % kBuffers];
    corner.column = panel * kPanelColumns;
#pragma unroll
    for (int column = 0; column < kPanelColumns; column += kMmaDepth) {
      ptx::store_matrices(buffer.slice_address(0, column, lane),
                          rows.slices[(corner.column + column) / kMmaDepth]);
    }
    ptx::fence_async_proxy();
    __syncwarp();
    // Committing is slow, so it is left to the end unless buffers are reused.
    constexpr int kPanels = kColumns / kPanelColumns;
    if (ptx::elect_one()) {
      ptx::tma_store(map, corner, buffer.address());
      if (kPanels > kBuffers || panel == kPanels - 1) ptx::commit_stores();
    }
  }
}

// The same for rows that are not evenly spaced, with a copy for each. `destination` is that of the
// thread's row number lane % 4, or null. Rows of `staging` are padded against bank conflicts.
template <int kColumns>
TT_DEVICE void store_scattered(const Operand<kColumns>& rows, u32 staging, int row_bytes,
                               void* destination, int columns) {
  const u32 lane = ptx::fresh_lane();
  ptx::wait_for_store_reads<0>();
  __syncwarp();
#pragma unroll
  for (int slice = 0; slice < kColumns / kMmaDepth; ++slice)
    ptx::store_matrices(staging + lane % 16 * row_bytes + lane / 16 * 16 + slice * 32,
                        rows.slices[slice]);
  ptx::fence_async_proxy();
  __syncwarp();
  if (destination != nullptr)
    ptx::bulk_store(destination, staging + fragment_row(lane % 4, lane) * row_bytes,
                    columns * kElementBytes);
  ptx::commit_stores();
}

// Follows a kernel's other shared memory, because a configuration may have no room for it.
template <int kStagingColumns>
class WarpStaging {
 public:
  static constexpr int kBytes = kWarpRows * kStagingColumns * kElementBytes;

  template <class Shared>
  TT_DEVICE WarpStaging(Shared& shared, int warp)
      : memory_(reinterpret_cast<unsigned char*>(&shared + 1) + warp * kBytes) {}

  template <int kPanelColumns>
  TT_DEVICE auto& panels() const {
    using Panels = SharedTile<kWarpRows, kPanelColumns>[kStagingColumns / kPanelColumns];
    return *reinterpret_cast<Panels*>(memory_);
  }

  // Rounds and writes the warp's rows, of which the first `valid_rows` exist.
  template <Element kElement, int kColumns>
  TT_DEVICE void store(const Accumulator<kColumns>& rows, const Output& output,
                       ptx::BoxCorner corner, int valid_rows) const {
    Operand<kColumns> result;
    rows.template round_into<kElement>(result);
    if constexpr (kStagingColumns > 0) {
      store_staged(result, panels<store_columns(kColumns, kStagingColumns)>(), output.map, corner);
    } else {
      store_rows(result, output.rows.at(corner.batch, corner.row, corner.head), output.rows,
                 valid_rows);
    }
  }

  // The block's shared memory must outlast the stores that read it.
  TT_DEVICE void drain() const {
    if constexpr (kStagingColumns > 0) ptx::wait_for_store_reads<0>();
  }

 private:
  unsigned char* memory_;
};

}  // namespace truetile::kernels::sm90
