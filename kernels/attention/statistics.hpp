// What backward keeps for each query.
#pragma once

namespace truetile::kernels {

struct alignas(8) Statistic {
  float log_sum;  // the LSE in base 2, so that P = exp2(logit - log_sum)
  float shift;    // dLSE - dO . O, so that dS = P * (dP + shift)
};

// Past this size the rounding of logit - log sum starts to show, and weights are cut off at 1.
inline constexpr float kHugeLogSum = 0x1p20F;

// Past this size nothing is left of that difference. The log sum is then lowered by more than its
// error, which keeps the weight exact where one key dominates.
inline constexpr float kUnresolvedLogSum = 0x1p23F;
inline constexpr float kLogSumMargin = 0x1p-21F;

// The float32 sums of dQ keep each 32 columns in the order in which threads hold them, which is
// free of bank conflicts: 8 adjacent columns are two groups of 4 that lie 16 apart.
inline constexpr int kSumPanelColumns = 32;

constexpr int place_in_sums(int column) {
  return column / 32 * 32 + column % 8 / 4 * 16 + column % 32 / 8 * 4 + column % 4;
}

// The portable pass keeps each 16 columns as four lanes hold them, so that a lane adds 16 bytes.
constexpr int place_in_quads(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

}  // namespace truetile::kernels
