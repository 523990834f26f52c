// A thread's place in a TeamGrid.
#pragma once

#include "common/quantize.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

TT_DEVICE u64 thread_in_grid() {
  return static_cast<u64>(blockIdx.x) * kQuantizeThreads + threadIdx.x;
}

// The team's members are numbered from 0 to kTeamRows - 1. Those past the end of the matrix are
// padding, or nothing at all.
class Team {
 public:
  // The compiler divides in 32 bits when the operands fit.
  TT_DEVICE Team(const TeamGrid& grid, u64 thread) : grid_(grid) {
    u64 team = thread / grid.row_threads;
    position_ = thread - team * grid.row_threads;
    matrix_ = team < grid.teams ? 0 : team / grid.teams;
    team -= matrix_ * grid.teams;
    first_row_ = team / kTeamRowStep * kSwizzleRows + team % kTeamRowStep;
    rows_ = rows_until(grid.rows);
    scale_rows_ = rows_until(grid.scale_rows);
  }

  // Among the threads that work on these rows.
  TT_DEVICE u64 position() const { return position_; }

  TT_DEVICE bool has_values(int member) const { return member * kTeamRowStep < rows_; }
  TT_DEVICE bool has_scales(int member) const { return member * kTeamRowStep < scale_rows_; }

  TT_DEVICE i64 row_offset(int member, i64 row_bytes) const {
    return (matrix_ * grid_.rows + first_row_) * row_bytes + member * kTeamRowStep * row_bytes;
  }

  // Among scales that have `scale_rows` for each matrix.
  TT_DEVICE i64 scale_offset(int member, i64 block, ScaleLayout layout, i64 scale_rows) const {
    return layout.offset(matrix_ * scale_rows + first_row_, block) +
           member * layout.row_offset(kTeamRowStep);
  }

  TT_DEVICE i64 scale_offset(int member, i64 block, ScaleLayout layout) const {
    return scale_offset(member, block, layout, grid_.scale_rows);
  }

 private:
  TT_DEVICE int rows_until(i64 end) const {
    return min(end - first_row_, static_cast<i64>(kSwizzleRows));
  }

  const TeamGrid& grid_;
  i64 matrix_;
  i64 first_row_;
  u64 position_;
  int rows_;
  int scale_rows_;
};

// How many of the `width` columns from `first` on lie in the row.
TT_DEVICE int columns_inside(i64 columns, i64 first, int width) {
  return larger(min(columns - first, static_cast<i64>(width)), 0);
}

}  // namespace truetile::kernels
