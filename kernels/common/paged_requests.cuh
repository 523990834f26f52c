// What both ways of dividing a paged call start from.
#pragma once

#include "common/offsets.cuh"
#include "common/paged_schedule.hpp"
#include "ptx/math.cuh"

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

TT_DEVICE u64 sum_so_far(u64 value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2)
    value += ptx::from_lower_lane(value, distance);
  return value;
}

// An atomic addition for each lane, made once for the warp: 64-bit ones are loops.
TT_DEVICE u64 claim(u64& next, u64 size) {
  const u64 end = sum_so_far(size);
  const u64 start = ptx::lane() == kWarpThreads - 1 && end != 0 ? atomicAdd(&next, end) : 0;
  return ptx::from_lane(start, kWarpThreads - 1) + end - size;
}

// The scratch that split requests have taken. It lives in shared memory.
struct SplitScratch {
  u32 partial_rows;
  u32 merged_rows;

  TT_DEVICE void take(const PagedHeads& heads, PagedRequest& request) {
    if (request.splits == 1) return;
    const u32 rows = request.band.queries * heads.all();
    request.first_partial = atomicAdd(&partial_rows, rows * request.splits);
    request.first_merged = atomicAdd(&merged_rows, rows);
  }
};

}  // namespace truetile::kernels
