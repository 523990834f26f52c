// What the host and fold.cuh agree on.
#pragma once

#include "common/block_format.hpp"

namespace truetile::kernels {

inline constexpr int kFoldThreads = 1024;
inline constexpr int kAuditsPerBlock = 2;

// What one block of the pass found.
struct alignas(8) FoldReport {
  float squared_error;  // summed over its audits; infinite if one of its rows does not fold well
  u32 one_signed;       // bit i: operand i has a row whose values mostly share a sign
};

// Absent where nothing was folded.
struct FoldReports {
  FoldReport* data = nullptr;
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
  FoldReport* reports;  // one for each block
  int columns;
};

}  // namespace truetile::kernels
