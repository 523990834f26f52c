// Two ways for a warp to write its 16 rows of results, neither waiting for another warp.
#pragma once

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

// Straight from registers, 16 bytes a thread, for tiles that leave no shared memory to stage in.
// `row` is one of the thread's two.
template <int kColumns>
TT_DEVICE void store_row(const Operand<kColumns>& rows, int row, u16* destination,
                         int valid_columns) {
  const int lane_column = ptx::lane() % 4 * 8;
#pragma unroll
  for (int column = 0; column < kColumns; column += 2 * kMmaDepth) {
    const auto& left = rows.slices[column / kMmaDepth];
    const auto& right = rows.slices[column / kMmaDepth + 1];
    u32 words[4] = {left[row], left[row + 2], right[row], right[row + 2]};
    transpose_quad(words);
    if (column < valid_columns - lane_column) {
      *reinterpret_cast<uint4*>(destination + lane_column + column) = {words[0], words[1], words[2],
                                                                       words[3]};
    }
  }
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

  // Scales, rounds and writes the warp's rows, of which the first `valid_rows` exist.
  template <Element kElement, int kColumns>
  TT_DEVICE void store(Accumulator<kColumns>& rows, const float (&factors)[kThreadRows],
                       const Output& output, ptx::BoxCorner corner, int valid_rows) const {
    Operand<kColumns> result;
    rows.scale_rows(factors);
    rows.template round_into<kElement>(result);
    if constexpr (kStagingColumns > 0) {
      store_staged(result, panels<store_columns(kColumns, kStagingColumns)>(), output.map, corner);
    } else {
      u16* const first_row = output.data + corner.batch * output.batch_stride +
                             corner.head * output.head_stride + corner.row * output.row_stride;
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        store_row(result, row, first_row + fragment_row(row) * output.row_stride,
                  fragment_row(row) < valid_rows ? output.columns : 0);
      }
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
