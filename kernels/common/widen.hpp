// What the host and widen.cuh agree on.
#pragma once

#include "common/fold.hpp"

namespace truetile::kernels {

inline constexpr int kWidenThreads = 256;
inline constexpr int kWidenSpan = 1024;  // the columns that a warp takes at a time
inline constexpr int kStepDepth = 128;   // the K of one step of a product

// Of one row in one step.
constexpr int step_bytes(Format format) { return kStepDepth / elements_per_byte(format); }

struct WidenParams {
  BlockMatrix source;  // without scales, its data is 16-bit
  Element element;     // of 16-bit data
  u16* widened;        // (terms, rows, columns rounded up to kStepDepth)
  int rows;
  int columns;
  bool interleaved;  // as the weights' Decoder is
  FoldReports folding;
};

}  // namespace truetile::kernels
