// The tile of a block, in kernels that have a block for each.
#pragma once

#include "ptx/grid.cuh"
#include "sm80/attention.hpp"

namespace truetile::kernels::sm80 {

// Lives in shared memory, which spares registers.
struct DenseTile {
  Sequence sequence;
  Range columns;  // that it sees
  int head;
  int row;
  int blocks;      // of columns, which start at the first that it sees
  int top_column;  // of the last block

  // By all threads. False for a surplus block of a packed batch.
  TT_DEVICE bool find(const Schedule& schedule, Anchor anchor, Shape shape) {
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (blockIdx.x >= schedule.tiles()) return false;
    if (threadIdx.x == 0) {
      const int rows = shape.rows();
      const TileIndex tile = TileFinder{}.find(schedule, blockIdx.x, sequence);
      head = tile.head;
      row = first_row_of(anchor, sequence.band, tile.rank, rows);
      columns = sequence.band.keys_seen_by_any({row, row + rows});
      blocks = ceil_div<u32>(columns.size(), shape.block_columns);
      top_column = columns.begin + (blocks - 1) * shape.block_columns;
    }
    __syncthreads();
    return true;
  }
};

}  // namespace truetile::kernels::sm80
