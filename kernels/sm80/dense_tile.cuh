// The tile of a block, in kernels that have a block for each.
#pragma once

#include "common/schedule.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels::sm80 {


// Lives in shared memory, which spares registers.
struct DenseTile {
  Sequence sequence;
  Range columns;  // that it sees
  int head;
  int row;

  // By all threads. False for a surplus block of a packed batch.
  TT_DEVICE bool find(const Schedule& schedule, Anchor anchor, int rows) {
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (blockIdx.x >= schedule.tiles()) return false;
    if (threadIdx.x == 0) {
      const TileIndex tile = TileFinder{}.find(schedule, blockIdx.x, sequence);
      head = tile.head;
      row = first_row_of(anchor, sequence.band, tile.rank, rows);
      columns = sequence.band.keys_seen_by_any({row, row + rows});
    }
    __syncthreads();
    return true;
  }

  TT_DEVICE Range existing_rows() const { return {0, sequence.band.queries}; }
  TT_DEVICE int blocks(u32 block_columns) const { return ceil_div<u32>(columns.size(), block_columns); }
};

}  // namespace truetile::kernels::sm80
