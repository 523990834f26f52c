// Sums of any length on the tensor cores. Those truncate as they add, which loses 7e-8 of the sum
// at every instruction. So a long sum is made in parts, which ordinary additions gather in a carry.
#pragma once

#include "core/fragment.cuh"

namespace truetile::kernels {

constexpr u32 power_of_two_within(u32 limit) {
  return limit < 2 ? 1 : 2 * power_of_two_within(limit / 2);
}

// The blocks of `kDepth` terms in a part of `length` instructions.
template <int kDepth>
TT_DEVICE int part_blocks(u32 length) {
  return length / power_of_two_within(kDepth / kMmaDepth);
}

// Cuts a loop over `blocks` blocks into parts, which leaves the loop itself as it would be.
// `run(count)` works through some, and `end(first, last)` follows each part if there are several.
TT_DEVICE void in_parts(int blocks, int part_blocks, auto run, auto end) {
#pragma unroll 1
  for (bool first = true;; first = false) {
    const int count = min(blocks, part_blocks);
    blocks -= count;
    run(count);
    if (first && blocks == 0) [[likely]]
      return;
    end(first, blocks == 0);
    if (blocks == 0) return;
  }
}

// The same for a loop that cannot be cut. It counts the blocks of a sum, each of `kSteps`
// instructions. `length` is the instructions in a part: a power of two, and at least kSteps.
template <int kSteps>
class Parts {
 public:
  // Counts a block. True if the blocks before it make whole parts.
  TT_DEVICE bool next(u32 length) {
    const u32 before = steps_;
    steps_ += kCounted;
    return before != 0 && (before & (length - 1)) == 0;
  }

  // Whether next() has been true at all, and whether it just was for the first time.
  TT_DEVICE bool many(u32 length) const { return steps_ > length; }
  TT_DEVICE bool first(u32 length) const { return steps_ == length + kCounted; }

 private:
  static constexpr u32 kCounted = power_of_two_within(kSteps);

  u32 steps_ = 0;
};

// Adds `sum` to `carried`, and leaves in `sum` what that rounds off.
TT_DEVICE void carry_over(float& carried, float& sum) {
  const float total = carried + sum;
  sum = fabsf(total) < ptx::infinity() ? sum - (total - carried) : 0;
  carried = total;
}

// The finished parts of a thread's `kCount` sums. It lives in local memory, as would the rest of an
// object that had it as a member: make it a variable of its own.
template <int kCount>
class Carry {
 public:
  // Takes over a part. The earlier ones are first multiplied by the factor of their row, and after
  // the `last`, which is never the first, the sums get the whole back.
  TT_DEVICE void take(float (&sums)[kCount], bool first, bool last = false,
                      float2 factors = {1, 1}) {
    u32 adds = !first;
#pragma unroll
    for (int begin = 0; begin < kCount; begin += kAtOnce) {
      const int end = min(begin + kAtOnce, kCount);
      ptx::pin(adds);
      if (adds) {
#pragma unroll
        for (int i = begin; i < end; i += 4) add(quads_[i / 4], sums + i, last, factors);
      } else {
#pragma unroll
        for (int i = begin; i < end; i += 4) {
          ptx::store_local(quads_[i / 4], {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
          sums[i] = sums[i + 1] = sums[i + 2] = sums[i + 3] = 0;
        }
      }
    }
  }

  TT_DEVICE void give_back(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 carried = ptx::load_local(quads_[i / 4]);
      sums[i] += carried.x;
      sums[i + 1] += carried.y;
      sums[i + 2] += carried.z;
      sums[i + 3] += carried.w;
    }
  }

 private:
  static_assert(kCount % 4 == 0);

  // A branch for every so many sums keeps ptxas from starting more loads than it has registers for.
  static constexpr int kAtOnce = 16;

  static TT_DEVICE void add(float4& quad, float* sums, bool last, float2 factors) {
    const float4 stored = ptx::load_local(quad);
    float carried[] = {stored.x * factors.x, stored.y * factors.x, stored.z * factors.y,
                       stored.w * factors.y};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      carry_over(carried[i], sums[i]);
      if (last) sums[i] = carried[i];
    }
    ptx::store_local(quad, {carried[0], carried[1], carried[2], carried[3]});
  }

  float4 quads_[kCount / 4];
};

}  // namespace truetile::kernels
