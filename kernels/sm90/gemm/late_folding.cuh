// Folds the rows that the first pass left, in spare warps of the FP8 product.
//
// Warps draw rows from one counter, and wait for nothing. So a row that a tile needs is either with
// a running warp or left for the tile's own block to draw, however few blocks are resident.
#pragma once

#include "common/folder.cuh"
#include "ptx/tma.cuh"
#include "sm90/gemm/tiles.cuh"

namespace truetile::kernels::sm90 {

TT_DEVICE void fold_late_rows(const FoldParams& params) {
  if (params.early_rows == params.rows()) return;
  const bool leads = ptx::lane() == 0;
  const auto draw = [&] { return leads ? atomicAdd(&params.late->next_place, 1) : 0; };
  u32 folded = 0;
#pragma unroll 1
  for (u32 place = ptx::uniform(draw()); place < params.rows(); ++folded) {
    const OperandRow row = params.row_at(place);
    const bool folds_well = Folder::fold(params, row);
    const u32 next = draw();
    __syncwarp();
    if (leads) {
      if (!folds_well) atomicOr(&params.late->refused, 1);
      ptx::count_down(params.operands[row.side].rows_left + row.index / kFoldPanelRows, 1);
    }
    place = ptx::uniform(next);
  }
  if (leads) ptx::count_down(&params.late->rows_left, folded);
}

// After this, TMA may read the tile's rows.
TT_DEVICE void wait_until_folded(const FoldParams& params, TileCorner corner) {
  if (params.early_rows == params.rows()) return;
  const auto wait = [](const FoldedOperand& operand, int row) {
    // The second block of a pair can lie past the last feature.
    ptx::wait_for_zero(operand.rows_left + smaller(row, operand.rows - 1) / kFoldPanelRows);
  };
  wait(params.operands[0], corner.token);
  wait(params.operands[1], corner.feature);
  ptx::fence_async_proxy_global();
}

}  // namespace truetile::kernels::sm90
