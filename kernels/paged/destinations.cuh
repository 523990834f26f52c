// Where the tokens of a CTA go, in a kernel that writes them to their slots. A slot outside the
// pool is skipped, and of tokens that share a slot the last stays.
#pragma once

#include "paged/params.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

// Lives in shared memory.
class Destinations {
 public:
  struct Destination {
    i64 page;  // negative for a token that is skipped
    i64 slot;
  };

  static TT_DEVICE Range tokens(const AppendedSlots& params) {
    const int first = params.tokens.begin + blockIdx.x * params.cta_tokens;
    return {first, min(first + params.cta_tokens, params.tokens.end)};
  }

  // By all threads.
  TT_DEVICE void find(const AppendedSlots& params) {
    const Range own = tokens(params);
    const int thread = threadIdx.x;
    const auto later_slot = [&](int token) {
      return token < params.tokens.end ? params.slots[token] : -1;
    };
    i64 later[kAtOnce] = {later_slot(own.begin + thread)};
    if (thread < kWarpThreads) reinterpret_cast<uint4*>(filter_)[thread] = {};
    __syncwarp();
    if (thread < own.size()) {
      const i64 slot = slots_[thread] = later[0];
      const i64 page = slot >= 0 && slot < params.pool_slots ? slot / params.page_size : -1;
      found_[thread] = {page, slot - page * params.page_size};
      atomicOr(&filter_[hash(slot) / 32], 1U << hash(slot) % 32);
    }
    __syncthreads();
    for (int first = own.begin + thread; first < params.tokens.end;
         first += kAtOnce * kAppendThreads) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) later[i] = later_slot(first + i * kAppendThreads);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (later[i] < 0 || (filter_[hash(later[i]) / 32] >> hash(later[i]) % 32 & 1) == 0)
          continue;
#pragma unroll 1
        for (int token = min(own.end, first + i * kAppendThreads) - own.begin; token-- > 0;) {
          if (slots_[token] == later[i]) found_[token].page = -1;
        }
      }
    }
    __syncthreads();
  }

  // Counted from the CTA's first.
  TT_DEVICE Destination operator[](int token) const { return found_[token]; }

 private:
  static constexpr int kAtOnce = 8;
  static constexpr int kFilterBits = 12;  // four words a lane

  static TT_DEVICE u32 hash(i64 slot) {
    return static_cast<u32>(slot) * 0x9e3779b1 >> (32 - kFilterBits);
  }

  alignas(16) u32 filter_[(1 << kFilterBits) / 32];  // has a bit for each of the CTA's slots, which
                                                     // spares most comparisons
  i64 slots_[kMostCtaTokens];
  Destination found_[kMostCtaTokens];
};

}  // namespace truetile::kernels
