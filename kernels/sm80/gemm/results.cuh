// From a warp's sums to the result of the portable product, straight from registers.
#pragma once

#include "common/gemm_result.cuh"
#include "sm80/gemm/weights.cuh"

namespace truetile::kernels::sm80 {

// The sums of 16 rows. A lane has two of the rows, and eight neighbouring features.
using RowSums = float[kFeatureTiles][4];

class GemmWriter {
 public:
  TT_DEVICE GemmWriter(const GemmParams& params, int first_feature)
      : params_(params), factor_(params.result), feature_(first_feature + ptx::lane() % 4 * kRun) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) biases_[i] = bias_of(params.result, feature_ + i);
  }

  template <int kTiles>
  TT_DEVICE void write(const RowSums (&sums)[kTiles], int first_token) const {
    const bool two_terms = params_.two_terms;
    with_element(params_.result.element, [&]<Element kElement>() {
#pragma unroll
      for (int band = 0; band < 2 * kTiles; ++band) {
        if (two_terms && band % 2 == 1) continue;
        const int token = first_token + 8 * (two_terms ? band / 2 : band) + ptx::lane() / 4;
        Run<kElement> run;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const float* const sum = sums[band / 2][i / 2] + i % 2;
          const float total = band % 2 == 1 ? sum[2] : two_terms ? sum[0] + sum[2] : sum[0];
          run.values[i] =
              narrowed<kElement>(fmaf(total * factor_.first, factor_.second, biases_[i]));
        }
        if (token < params_.result.tokens) store(run, token);
      }
    });
  }

 private:
  static constexpr int kRun = 2 * kFeatureTiles;

  template <Element kElement>
  struct alignas(16) Run {
    Stored<kElement> values[kRun];
  };

  template <Element kElement>
  TT_DEVICE void store(const Run<kElement>& run, int token) const {
    Stored<kElement>* const destination = row_of<kElement>(params_.result, token) + feature_;
    const int count = params_.result.features - feature_;
    if (count >= kRun && reinterpret_cast<u64>(destination) % 16 == 0) {
      struct Vectors {
        uint4 parts[sizeof(run) / 16];
      };
      *reinterpret_cast<Vectors*>(destination) = __builtin_bit_cast(Vectors, run);
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) destination[i] = run.values[i];
    }
  }

  const GemmParams& params_;
  Factor factor_;
  int feature_;
  float biases_[kRun];
};

}  // namespace truetile::kernels::sm80
