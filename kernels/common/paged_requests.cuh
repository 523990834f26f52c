// What both ways of dividing a paged call start from.
#pragma once

#include "common/paged_schedule.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

// The length is 0 unless the request is real.
TT_DEVICE PagedRequest request_of(const SchedulePagedParams& params, int index, Range rows,
                                  i64 length, Sequence::Kind kind) {
  if (length < 0 || length > params.most_keys) kind = Sequence::Kind::broken;
  return {.band = Band::of(rows.size(), kind == Sequence::Kind::real ? length : 0, params.reach),
          .kind = kind,
          .index = index,
          .first_token = rows.begin};
}

// Of the last tile, which is about the longest.
TT_DEVICE u32 blocks_of(const SchedulePagedParams& params, const PagedRequest& request) {
  const Band& band = request.band;
  const int tokens = params.heads.group.divide(params.tile_rows.value - 1) + 1;
  const int keys = band.keys_seen_by_any({band.queries - tokens, band.queries}).size();
  return params.block_keys.divide(keys + params.block_keys.value - 1);
}

}  // namespace truetile::kernels
