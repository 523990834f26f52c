// How a warp writes its 16 rows of results, without waiting for another warp.
#pragma once

#include "common/store_row.cuh"
#include "sm90/block.hpp"
#include "sm90/tile.cuh"

namespace truetile::kernels::sm90 {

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
