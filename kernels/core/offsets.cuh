// Offsets cannot be trusted. Each is replaced by the largest so far that lies inside the tensor, so
// that every row has exactly one owner. A sequence is broken if this changes its offsets, or if
// they lie where offsets fall, since either side of a fall may be the wrong one.
#pragma once

#include "core/schedule.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

struct Prefix {
  int before;  // of the threads before this one
  int total;
};

// Over the CTA, for values of which 0 is the identity.
template <class Combine>
TT_DEVICE Prefix scan(int value, Combine combine) {
  constexpr int kWarps = kScheduleThreads / kWarpThreads;
  __shared__ int warp_totals[kWarps];
  const int warp = threadIdx.x / kWarpThreads;
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    value = combine(value, ptx::from_lower_lane(value, distance));
  }
  __syncthreads();
  if (ptx::lane() == kWarpThreads - 1) warp_totals[warp] = value;
  __syncthreads();
  Prefix prefix = {ptx::from_lower_lane(value, 1), 0};
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (other < warp) prefix.before = combine(prefix.before, warp_totals[other]);
    prefix.total = combine(prefix.total, warp_totals[other]);
  }
  return prefix;
}

// Read by the whole CTA, a CTA's worth at a time. Sequences -1 and `count` are the gaps.
struct Offsets {
  static constexpr auto kMax = [](int a, int b) { return max(a, b); };

  struct Extent {
    Range rows;
    bool intact;
  };

  const IndexTable& offsets;
  int count;
  int total;
  int reached = 0;
  bool surveyed = false;
  Range disputed = {};  // from the lowest offset that fell to the highest that one fell from

  TT_DEVICE i64 offset(int index) const {
    return index < 0 ? 0 : index > count ? total : offsets[index];
  }

  TT_DEVICE Extent extent_of(int sequence) {
    const i64 begin = offset(sequence);
    const i64 end = offset(sequence + 1);
    const Range rows = claim(end, reached);
    if (!surveyed && __syncthreads_or(fell(end, rows) || count + 1 >= kScheduleThreads)) survey();
    surveyed = true;
    const bool in_dispute = rows.end > disputed.begin && rows.begin < disputed.end;
    return {rows, rows.begin == begin && rows.end == end && !in_dispute};
  }

  // The rows up to `end` that no earlier sequence has.
  TT_DEVICE Range claim(i64 end, int& claimed) const {
    const int inside = end < 0 || end > total ? 0 : static_cast<int>(end);
    const Prefix highest = scan(inside, kMax);
    const int first = max(claimed, highest.before);
    claimed = max(claimed, highest.total);
    return {first, max(first, inside)};
  }

  static TT_DEVICE bool fell(i64 end, Range rows) { return end >= 0 && end < rows.begin; }

  TT_DEVICE void survey() {
    int claimed = 0;
    int deepest = 0;  // counted down from `total`
    int highest = 0;
#pragma unroll 1
    for (int first = 0; first <= count; first += kScheduleThreads) {
      const i64 end = offset(first + threadIdx.x);
      const Range rows = claim(end, claimed);
      if (!fell(end, rows)) continue;
      deepest = max(deepest, total - static_cast<int>(end));
      highest = rows.begin;
    }
    disputed = {total - scan(deepest, kMax).total, scan(highest, kMax).total};
  }
};

}  // namespace truetile::kernels
