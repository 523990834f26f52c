// Tiles on Hopper: wgmma on them, and TMA stores of the results.
#pragma once

#include "core/fragment.cuh"
#include "core/params.hpp"
#include "core/smem_tile.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace truetile::kernels::sm90 {

template <class Tile>
TT_DEVICE ptx::Descriptor descriptor_of(const Tile& tile) {
  return ptx::Descriptor::of(tile.address(), tile.kRowBytes, tile.kAtomBytes, tile.kPanelBytes);
}

// A warpgroup's left operand for a whole tile of work. Its first `kHeld` columns are kept in
// registers, which spares shared memory's bandwidth.
template <Element kElement, int kDepth, int kHeld>
struct Resident {
  static constexpr int kSlice = mma_depth(kElement);

  const SmemTile<kElement, kWarpgroupRows, kDepth>& tile;
  Operand<max(kHeld / kSlice, 1) * kMmaDepth> held;

  TT_DEVICE Resident(const SmemTile<kElement, kWarpgroupRows, kDepth>& tile, int warp_row)
      : tile(tile) {
    const int lane = ptx::fresh_lane();
    if constexpr (kHeld > 0) {
#pragma unroll
      for (int k = 0; k < kHeld; k += kSlice)
        ptx::load_matrices(held.slices[k / kSlice], tile.slice_address(warp_row, k, lane));
    }
  }
};

// Starts d = a * b^T, or d += a * b^T, as one wgmma group, to which `last()` may add.
template <bool kAdds = false, Element kElement, int kN, int kDepth, int kHeld>
TT_DEVICE void start_mma_transposed(auto& d, const Resident<kElement, kDepth, kHeld>& a,
                                    const SmemTile<kElement, kN, kDepth>& b, auto... last) {
  const auto multiply = [&](const auto& slice, int k) {
    ptx::Wgmma<kN, kElement>::template run<ptx::Major::k>(
        d.values, slice, descriptor_of(b) + b.offset(0, k), kAdds || k > 0);
  };
  if constexpr (kAdds) ptx::pin(d.values);
  ptx::wgmma_fence();
  if constexpr (kHeld > 0) {
#pragma unroll
    for (int k = 0; k < kHeld; k += a.kSlice) multiply(a.held.slices[k / a.kSlice], k);
  }
#pragma unroll
  for (int k = kHeld; k < kDepth; k += a.kSlice) {
    multiply(descriptor_of(a.tile) + a.tile.offset(0, k), k);
  }
  (last(), ...);
  ptx::wgmma_commit();
}

// Starts d += a * b, or with Major::k d += a * b^T, over some `columns` of a. It leaves the wgmma
// group open. Unless it `adds`, it overwrites d.
template <ptx::Major kMajor, int kN, int kDepth, class Tile>
TT_DEVICE void start_mma_on_columns(Accumulator<kN>& d, Operand<kDepth>& a, const Tile& b,
                                    Range columns, bool adds = true) {
  constexpr Element kElement = Tile::kElement;
  constexpr bool kTransposed = kMajor == ptx::Major::k;
  const SmemTile<kElement, kTransposed ? kN : kDepth, kTransposed ? kDepth : kN>& tile = b;
  ptx::pin(d.values);
#pragma unroll
  for (int k = columns.begin; k < columns.end; k += kMmaDepth) ptx::pin(a.slices[k / kMmaDepth]);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = columns.begin; k < columns.end; k += kMmaDepth) {
    const u32 offset = kTransposed ? tile.offset(0, k) : tile.offset(k, 0);
    ptx::Wgmma<kN, kElement>::template run<kMajor>(d.values, a.slices[k / kMmaDepth],
                                                   descriptor_of(tile) + offset, adds || k > 0);
  }
}

// The same over all columns, as one wgmma group.
template <ptx::Major kMajor = ptx::Major::mn, int kN, int kDepth, class Tile>
TT_DEVICE void start_mma_accumulate(Accumulator<kN>& d, Operand<kDepth>& a, const Tile& b,
                                    bool adds = true) {
  start_mma_on_columns<kMajor>(d, a, b, {0, kDepth}, adds);
  ptx::wgmma_commit();
}

// The same in two halves of N. ptxas refuses an instruction with more operands than a thread has
// registers at launch, which is 128 in a CTA of four warpgroups.
template <Element kElement, int kN, int kDepth>
TT_DEVICE void start_mma_accumulate_in_halves(Accumulator<kN>& d, Operand<kDepth>& a,
                                              const SmemTile<kElement, kDepth, kN>& b) {
  auto& halves = reinterpret_cast<float (&)[2][kN / 4]>(d.values);
  ptx::pin(d.values);
  ptx::pin(a.slices);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 2 * kDepth / kMmaDepth; ++i) {
    ptx::Wgmma<kN / 2, kElement>::template run<ptx::Major::mn>(
        halves[i % 2], a.slices[i / 2],
        descriptor_of(b) + b.offset(i / 2 * kMmaDepth, i % 2 * kN / 2), true);
  }
  ptx::wgmma_commit();
}

// Waits for the MMA that writes `d`, after which `kLater` more were started.
template <int kLater>
TT_DEVICE void wait_mma(auto& d) {
  ptx::wgmma_wait<kLater>();
  ptx::pin(d.values);
}

// The same for start_mma_accumulate(), which needs `a` unchanged until now.
template <int kLater, int kN, int kDepth>
TT_DEVICE void wait_mma(Accumulator<kN>& d, Operand<kDepth>& a) {
  wait_mma<kLater>(d);
  ptx::pin(a.slices);
}

// How a warp writes its 16 rows of results, without waiting for another warp.

// Through the warp's own staging panels and TMA, which clips at the tensor's edges and lets the
// warp go on at once. With fewer staging panels than the rows need, they are reused.
template <Element kElement, int kColumns, int kPanelColumns, int kBuffers>
TT_DEVICE void store_staged(const Operand<kColumns>& rows,
                            SmemTile<kElement, kWarpRows, kPanelColumns> (&staging)[kBuffers],
                            const TensorMap& map, ptx::BoxCorner corner, int first_column = 0) {
  constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  const int lane = ptx::fresh_lane();
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (panel == 0) ptx::wait_for_store_reads<0>();
    if (panel >= kBuffers) ptx::wait_for_store_reads<kBuffers - 1>();
    __syncwarp();
    auto& buffer = staging[panel % kBuffers];
    const int start = panel * kPanelColumns;
    corner.column = first_column + start;
#pragma unroll
    for (int column = 0; column < kPanelColumns; column += kMmaDepth) {
      if (start + column == kColumns) break;
      ptx::store_matrices(buffer.slice_address(0, column, lane),
                          rows.slices[(start + column) / kMmaDepth]);
    }
    ptx::fence_async_proxy();
    __syncwarp();
    // Committing is slow, so it is left to the end unless buffers are reused.
    if (ptx::elect_one()) {
      ptx::tma_store(map, corner, buffer.address());
      if (kPanels > kBuffers || panel == kPanels - 1) ptx::commit_stores();
    }
  }
}

// Follows a kernel's other shared memory, because a configuration may have no room for it.
template <Element kElement, int kStagingColumns>
class WarpStaging {
 public:
  static constexpr int kBytes = bytes_of(kElement, kWarpRows* kStagingColumns);

  template <class Shared>
  TT_DEVICE WarpStaging(Shared& shared, int warp)
      : memory_(reinterpret_cast<unsigned char*>(&shared + 1) + warp * kBytes) {}

  template <int kPanelColumns>
  TT_DEVICE auto& panels() const {
    using Panels = SmemTile<kElement, kWarpRows, kPanelColumns>[kStagingColumns / kPanelColumns];
    return *reinterpret_cast<Panels*>(memory_);
  }

  // Rounds and writes the warp's rows, of which the first `valid_rows` exist.
  template <int kColumns>
  TT_DEVICE void store(const Accumulator<kColumns>& rows, const Output& output,
                       ptx::BoxCorner corner, int valid_rows) const {
    Operand<kColumns> result;
    rows.template round_into<kElement>(result);
    if constexpr (kStagingColumns > 0) {
      store_staged(result, panels<store_columns(kColumns, kStagingColumns)>(), output.map, corner,
                   corner.column);
    } else {
      store_rows(result, output.rows.at(corner.batch, corner.row, corner.head), output.rows,
                 valid_rows, corner.column);
    }
  }

  // The CTA's shared memory must outlast the stores that read it.
  TT_DEVICE void drain() const {
    if constexpr (kStagingColumns > 0) ptx::wait_for_store_reads<0>();
  }

 private:
  unsigned char* memory_;
};

}  // namespace truetile::kernels::sm90
