// Sums of any length on the tensor cores. Those truncate as they add, which loses 7e-8 of the sum
// at every instruction. So a long sum is made in parts, which ordinary additions gather in a carry.
#pragma once

#include "common/fragment.cuh"

namespace truetile::kernels {

// Whether a part ends before a block. The last block of a sum in parts ends one too.
struct PartEnd {
  bool reached = false;
  bool first = false;
  bool last = false;
};

// Counts the blocks of a sum, each of `kSteps` instructions. `length` is the instructions in a
// part: a power of two, and at least kSteps.
template <int kSteps>
class Parts {
 public:
  static TT_DEVICE Parts after(u32 blocks) {
    Parts parts;
    parts.steps_ = blocks * kCounted;
    return parts;
  }

  // Counts a block. True if the blocks before it make whole parts.
  TT_DEVICE bool next(u32 length) {
    const u32 before = steps_;
    steps_ += kCounted;
    return before != 0 && (before & (length - 1)) == 0;
  }

  TT_DEVICE PartEnd next(u32 length, bool last_block) {
    const bool whole = next(length);
    return {whole || (last_block && many(length)), first(length), last_block};
  }

  // Whether next() has been true at all, and whether it just was for the first time.
  TT_DEVICE bool many(u32 length) const { return steps_ > length; }
  TT_DEVICE bool first(u32 length) const { return steps_ == length + kCounted; }

 private:
  static constexpr u32 kCounted = [] {
    u32 power = 1;
    while (2 * power <= kSteps) power *= 2;
    return power;
  }();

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
  // the `last` the sums get the whole back.
  TT_DEVICE void take(float (&sums)[kCount], bool first, bool last = false,
                      float2 factors = {1, 1}) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 stored = first ? float4{} : ptx::load_local(quads_[i / 4]);
      float carried[] = {stored.x * factors.x, stored.y * factors.x, stored.z * factors.y,
                         stored.w * factors.y};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        carry_over(carried[j], sums[i + j]);
        if (last) sums[i + j] = carried[j];
      }
      ptx::store_local(quads_[i / 4], {carried[0], carried[1], carried[2], carried[3]});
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

  float4 quads_[kCount / 4];
};

}  // namespace truetile::kernels
