// What the GEMM kernels do with their sums. A long K is summed in parts by an outer loop, which
// carries them in local memory (core/long_sum.cuh). The inner loop and its registers stay as they
// are, and a sum of one part never touches the carry.
#pragma once

#include "core/decode.cuh"
#include "core/element.cuh"
#include "core/long_sum.cuh"
#include "gemm/params.hpp"

namespace truetile::kernels {

// Calls `add(first, end)` for each `part` of the steps, and at least once. It adds those steps to
// `sums`, and leaves no MMA running.
template <class Sums>
TT_DEVICE void sum_in_parts(Sums& sums, int steps, int part, auto add) {
  constexpr int kCount = sizeof(Sums) / sizeof(float);
  auto& values = reinterpret_cast<float (&)[kCount]>(sums);
  Carry<kCount> carry;
#pragma unroll 1
  for (int first = 0;; first += part) {
    add(first, min(first + part, steps));
    if (first + part >= steps) break;
    carry.take(values, first == 0);
  }
  if (steps > part) carry.give_back(values);
}

// Making these starts their loads, and waits for none.
class GivenFactors {
 public:
  explicit TT_DEVICE GivenFactors(const GemmResult& result) : alpha_(result.alpha) {
#pragma unroll
    for (int i = 0; i < 3; ++i) factors_[i] = result.factors[i] != nullptr ? *result.factors[i] : 1;
  }

  TT_DEVICE double whole() const {
    return double{alpha_} * factors_[0] * factors_[1] * factors_[2];
  }

  // The gain with which a kernel widens its weights. NVFP4's follows a small global scale, so that
  // sums overflow only where the result does.
  template <Format kFormat>
  TT_DEVICE float gain() const {
    constexpr float kMost = Decoder<kFormat>::kMostGain;
    if (kFormat != Format::nvfp4) return kMost;
    return fminf(fmaxf(FloatScale{static_cast<float>(whole())}.power(), 0x1p-108F), kMost);
  }

 private:
  float alpha_;
  float factors_[3];
};

// The whole factor over the `gain` of the sums. It comes as two floats, since it may lie outside
// float32's range where the result does not.
struct Factor {
  float first;  // 1, unless the whole is extreme
  float second;

  explicit TT_DEVICE Factor(const GemmResult& result, float gain = 1) {
    const double whole = GivenFactors(result).whole() * inverse_of_power(gain);
    const double rest = fabs(whole) > 0x1p60 ? 0x1p-64 : fabs(whole) < 0x1p-60 ? 0x1p64 : 1;
    first = rest < 1 ? 0x1p64F : rest > 1 ? 0x1p-64F : 1;
    second = static_cast<float>(whole * rest);
  }
};

// Any feature past the last gets the last one's.
TT_DEVICE float bias_of(const GemmResult& result, int feature) {
  if (result.bias.data == nullptr) return 0;
  return lookup(result.bias, 0, min(feature, result.features - 1));
}

template <Element kElement>
TT_DEVICE Stored<kElement>* row_of(const GemmResult& result, int token) {
  return static_cast<Stored<kElement>*>(result.data) + token * result.row_stride;
}

}  // namespace truetile::kernels
