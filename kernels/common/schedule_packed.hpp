// What the host and schedule_packed.cuh agree on.
#pragma once

#include "common/schedule.hpp"

namespace truetile::kernels {

inline constexpr int kScheduleThreads = PackedSchedule::kMostRuns;
inline constexpr int kGapSequences = 2;  // before the first offset, and after the last

// Tile counts are rounded up to this many significant bits, so that few runs cover all lengths.
// The surplus tiles, at most one in 16, are empty.
inline constexpr int kTileCountBits = 5;

struct SchedulePackedParams {
  IndexTable row_offsets;
  IndexTable column_offsets;
  int count;
  int total_rows;
  int total_columns;
  Reach reach;      // of a query
  bool transposed;  // rows are keys
  Tiling tiling;
  PackedSchedule* schedule;
  Sequence* sequences;  // room for count + kGapSequences
};

}  // namespace truetile::kernels
