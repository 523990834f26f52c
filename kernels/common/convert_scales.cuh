// Copies scales from one layout to the other.
#pragma once

#include "common/team.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

struct ConvertScales {
  static TT_DEVICE void run(const ConvertScalesParams& params) {
    const Team team(params.grid, thread_in_grid());
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (thread_in_grid() >= params.grid.threads) return;

    const i64 block = team.position();
    u8 scales[kTeamRows] = {};  // as padding is
#pragma unroll
    for (int member = 0; member < kTeamRows; ++member) {
      const i64 offset = team.scale_offset(member, block, params.source_layout, params.source_rows);
      if (block < params.blocks && team.has_values(member)) scales[member] = params.source[offset];
    }
#pragma unroll
    for (int member = 0; member < kTeamRows; ++member) {
      const i64 offset = team.scale_offset(member, block, params.out_layout);
      if (team.has_scales(member)) params.out[offset] = scales[member];
    }
  }
};

}  // namespace truetile::kernels
