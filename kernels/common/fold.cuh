// The first pass of the fast route. It folds the rows that the product needs at once, and the
// product folds the others as it runs.
#pragma once

#include "common/folder.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class Fold {
 public:
  static TT_DEVICE void run(const FoldParams& params) {
    __shared__ u32 rows_taken;
    __shared__ u32 refused;
    if (threadIdx.x == 0) rows_taken = refused = 0;
    __syncthreads();
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (blockIdx.x == 0) reset_progress(params);

    while (true) {
      const u32 taken = ptx::uniform(ptx::lane() == 0 ? atomicAdd(&rows_taken, 1) : 0);
      const u32 place = taken * gridDim.x + blockIdx.x;
      if (place >= params.early_rows) break;
      if (!Folder::fold(params, params.row_at(place)) && ptx::lane() == 0) atomicOr(&refused, 1);
    }

    __syncthreads();
    if (threadIdx.x == 0) params.reports[blockIdx.x] = refused;
  }

 private:
  static TT_DEVICE void reset_progress(const FoldParams& params) {
    if (threadIdx.x == 0)
      *params.late = {.next_place = params.early_rows,
                      .rows_left = params.rows() - params.early_rows};
    for (int side = 0; side < 2; ++side) {
      const FoldedOperand& operand = params.operands[side];
      const int first_late = params.early_rows_of(side);
      for (int panel = threadIdx.x; panel < ceil_div(operand.rows, kFoldPanelRows);
           panel += kFoldThreads) {
        const int first = panel * kFoldPanelRows;
        const int end = first + smaller(kFoldPanelRows, operand.rows - first);
        operand.rows_left[panel] = larger(end - larger(first, first_late), 0);
      }
    }
  }
};

}  // namespace truetile::kernels
