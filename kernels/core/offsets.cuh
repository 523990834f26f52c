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

// Over a warp, for values of which 0 is the identity. Each lane's own value is included.
TT_DEVICE int scan_warp(int value, auto combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    value = combine(value, ptx::from_lower_lane(value, distance));
  }
  return value;
}

// The same over the CTA.
TT_DEVICE Prefix scan(int value, auto combine) {
  constexpr int kWarps = kScheduleThreads / kWarpThreads;
  __shared__ int warp_totals[kWarps];
  const int warp = threadIdx.x / kWarpThreads;
  value = scan_warp(value, combine);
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

struct Extent {
  Range rows;
  bool intact;
};

TT_DEVICE const int* address_of(const IndexTable& table, int index) {
  return static_cast<const int*>(table.data) + (index * table.stride << table.wide);
}

// Negative for an entry that no int holds.
TT_DEVICE int entry_of(const IndexTable& table, int index) {
  const int* const entry = address_of(table, index);
  const int high = table.wide ? entry[1] : 0;
  return high == 0 ? entry[0] : -1;
}

// Read by a whole CTA or warp, one sequence for each thread at a time and in their order. Sequences
// -1 and `count` are the gaps.
template <int kThreads = kScheduleThreads>
class Offsets {
 public:
  TT_DEVICE Offsets(const IndexTable& offsets, int count, int total)
      : offsets_(offsets), count_(count), total_(total) {}

  TT_DEVICE bool all_rise() const {
    bool falls = false;
#pragma unroll 1
    for (int first = -1; first <= count_; first += kThreads) {
      const Range rows = stated(first + thread());
      falls |= rows.end < rows.begin;
    }
    return !(kThreads == kWarpThreads ? ptx::any_lane(falls) : __syncthreads_or(falls));
  }

  // Right if all_rise().
  TT_DEVICE Range stated(int sequence) const { return {offset(sequence), offset(sequence + 1)}; }

  TT_DEVICE Extent extent_of(int sequence) {
    if (!checked_) {
      checked_ = true;
      rising_ = all_rise();
      if (!rising_) survey();
    }
    const Range wanted = stated(sequence);
    if (rising_) return {wanted, true};
    const Range rows = claim(wanted.end, reached_);
    const bool in_dispute = rows.end > disputed_.begin && rows.begin < disputed_.end;
    return {rows, rows.begin == wanted.begin && rows.end == wanted.end && !in_dispute};
  }

 private:
  static TT_DEVICE int thread() { return threadIdx.x % kThreads; }

  static TT_DEVICE Prefix highest_of(int value) {
    const auto larger = [](int a, int b) { return max(a, b); };
    if constexpr (kThreads == kWarpThreads) {
      value = scan_warp(value, larger);
      return {ptx::from_lower_lane(value, 1), ptx::from_lane(value, kWarpThreads - 1)};
    } else {
      return scan(value, larger);
    }
  }

  TT_DEVICE int offset(int index) const {
    const int entry = entry_of(offsets_, clamp(index, 0, count_));
    return index < 0 ? 0 : index > count_ ? total_ : entry;
  }

  // The rows up to `end` that no earlier sequence has.
  TT_DEVICE Range claim(int end, int& claimed) const {
    const int inside = end < 0 || end > total_ ? 0 : end;
    const Prefix highest = highest_of(inside);
    const int first = max(claimed, highest.before);
    claimed = max(claimed, highest.total);
    return {first, max(first, inside)};
  }

  TT_DEVICE void survey() {
    int claimed = 0;
    int deepest = 0;  // counted down from `total_`
    int highest = 0;
#pragma unroll 1
    for (int first = 0; first <= count_; first += kThreads) {
      const int end = offset(first + thread());
      const Range rows = claim(end, claimed);
      const bool fell = end >= 0 && end < rows.begin;
      deepest = fell ? max(deepest, total_ - end) : deepest;
      highest = fell ? rows.begin : highest;
    }
    disputed_ = {total_ - highest_of(deepest).total, highest_of(highest).total};
  }

  const IndexTable& offsets_;
  int count_;
  int total_;
  bool checked_ = false;
  bool rising_ = false;
  int reached_ = 0;
  Range disputed_;  // from the lowest offset that fell to the highest that one fell from
};

}  // namespace truetile::kernels
