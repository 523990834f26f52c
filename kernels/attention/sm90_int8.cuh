// What Hopper's forward kernel adds for q and k in int8, as to_int8.cuh leaves them.
#pragma once

#include "attention/int8_params.hpp"
#include "attention/softmax.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace truetile::kernels::sm90 {

// Starts integer sums at the bits of kIntegerBias, so that they need no conversion. An MMA of two
// constants does that, which leaves the kernel 11% faster than a conversion for each score. Lives
// in shared memory.
class BiasedSums {
 public:
  // By all threads, before the CTA's first barrier.
  TT_DEVICE void init() {
    constexpr u8 kCodes[] = {0x62, 0x60};  // 768 and 512 in e5m2
    static_assert(32 * 768 * 512 == kIntegerBias);
    if (threadIdx.x < kBytes) {
      factors_[0][threadIdx.x] = kCodes[0];
      factors_[1][threadIdx.x] = kCodes[1];
    }
    ptx::fence_async_proxy();
  }

  // It leaves the wgmma group open.
  template <int kKeys>
  TT_DEVICE void start(Accumulator<kKeys, int>& sums) const {
    const auto everywhere = [&](int side) {
      return ptx::Descriptor::unswizzled(ptx::shared_address(factors_[side]), 0, 0);
    };
    ptx::wgmma_fence();
    ptx::Wgmma<kKeys, Element::float8_e5m2>::template run<ptx::Major::k>(sums.values, everywhere(0),
                                                                         everywhere(1), false);
  }

 private:
  static constexpr int kBytes = 128;  // of a core matrix

  alignas(kBytes) u8 factors_[2][kBytes];
};

// The factors of a warp's scores, for each of its `blocks` from the last down. A key's scale is
// read a block ahead.
class Int8Factors {
 public:
  struct RowFactors {
    float of_row[kThreadRows];
  };

  TT_DEVICE Int8Factors(const Int8Scales& scales, const Sequence& sequence, int head, int kv_head,
                        int warp_row, int blocks)
      : keys_(scales.keys.of(sequence.columns, kv_head) + ptx::fresh_lane() % 4),
        next_(keys_[4 * (blocks - 1)]) {
    for (int i = 0; i < kThreadRows; ++i) {
      const int row =
          clamp(warp_row + fragment_row(i, ptx::fresh_lane()), 0, sequence.band.queries - 1);
      queries_[i] = scales.queries.of(sequence.rows, head)[row].scale;
    }
  }

  template <int kKeys>
  TT_DEVICE RowFactors draw(u32 key) const {
    const float scale = next_;
    if (key > 0) next_ = __ldg(keys_ + 4 * (key / kKeys - 1));
    return {queries_[0] * scale, queries_[1] * scale};
  }

 private:
  const float* keys_;
  mutable float next_;
  float queries_[kThreadRows];
};

// Gives the LSEs of a warp's rows what the keys' mean took from them.
TT_DEVICE void restore_key_mean(RowTotals& totals, const Int8Scales& scales,
                                const Sequence& sequence, int head, int warp_row, float scale) {
  for (int i = 0; i < kThreadRows; ++i) {
    const int row = min(warp_row + fragment_row(i, ptx::fresh_lane()), sequence.band.queries - 1);
    totals.lse[i] += scale * scales.queries.of(sequence.rows, head)[row].dot_with_mean;
  }
}

}  // namespace truetile::kernels::sm90
