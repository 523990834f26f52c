// What the host and fold.cuh agree on.
#pragma once

#include "common/block_format.hpp"

namespace truetile::kernels {

inline constexpr int kFoldThreads = 1024;
inline constexpr int kAuditsPerBlock = 2;

// From each block of the pass, the sum of its audits' squared relative errors, or infinity if one
// of its rows does not fold well. Absent where nothing was folded.
struct FoldReports {
  float* data = nullptr;
  int count = 0;
};

struct FoldedOperand {
  BlockMatrix source;
  u8* codes;       // e4m3, contiguous
  float* factors;  // one for each row
  int rows;
};

struct FoldParams {
  FoldedOperand operands[2];
  float* reports;  // one for each block
  int columns;
};

}  // namespace truetile::kernels
