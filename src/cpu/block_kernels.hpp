// The vectorised steps of the CPU back end.
//
// They work on panels: matrices whose rows are kPanelWidth floats, one for each query of a tile.
// With queries in the lanes, softmax needs no reduction across a vector.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace truetile::cpu {

inline constexpr int kPanelWidth = 64;
inline constexpr int kGemmRows = 4;

// A matrix that is read one element at a time.
struct Scalars {
  const float* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

// The state of online softmax: one panel row each.
struct SoftmaxRows {
  float* max;
  float* sum;
  float* correction;
};

// One value for each query. The pass for dk and dv has keys in the lanes and queries in the rows.
struct PerQuery {
  const float* data;
  bool in_lanes;
};

// Each step may stop after the first `width` columns, or go on to the end of the panel.
struct BlockKernels {
  const char* instruction_set;

  // result = a * b, plus result * keep if `keep` is not null. `rows` is a multiple of kGemmRows.
  void (*gemm)(float* result, int rows, int width, Scalars a, const float* b, int depth,
               const float* keep);

  // s = s * scale, then s = softcap * tanh(s / softcap) if softcap is not 0.
  void (*scale_scores)(float* scores, int rows, int width, float scale, float softcap);

  // Replaces scores by P, relative to the new maximum.
  void (*softmax)(float* scores, int rows, int width, SoftmaxRows state);

  // g = (g - delta) * the derivative of scale_scores, whose results `scores` holds.
  void (*scale_gradients)(float* gradients, const float* scores, int rows, int width,
                          PerQuery delta, float scale, float softcap);

  // s = min(exp(s - lse), 1), then g = g * s. A P of 0 gives 0, whatever g was.
  void (*weigh_gradients)(float* gradients, float* scores, int rows, int width, PerQuery lse);
};

// Those that this processor can run, fastest first.
std::span<const BlockKernels> available_kernels();

std::string kernel_name();

}  // namespace truetile::cpu
