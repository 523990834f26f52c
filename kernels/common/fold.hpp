// What the host and the kernels that fold agree on.
#pragma once

#include "common/block_format.hpp"

namespace truetile::kernels {

inline constexpr int kFoldThreads = 1024;
inline constexpr int kFoldPanelRows = 256;  // the product waits for this many at a time

// The state of the rows that are folded under the product.
struct LateRows {
  u32 next_place;
  u32 rows_left;
  u32 refused;  // nonzero if one of them folds badly
};

// Absent where nothing was folded.
struct FoldReports {
  u32* data = nullptr;
  int count = 0;
  LateRows* late = nullptr;
};

struct FoldedOperand {
  BlockMatrix source;
  u8* codes;       // e4m3, contiguous
  float* factors;  // one for each row
  u32* rows_left;  // to fold, in each panel
  int rows;
};

struct OperandRow {
  int side;
  u32 index;
};

// Rows have places in the order in which the product needs them: the tokens of its first group of
// tiles, every feature, and the other tokens.
struct FoldParams {
  FoldedOperand operands[2];  // tokens and features
  u32* reports;               // from each block of the first pass: nonzero if a row folds badly
  LateRows* late;
  int columns;
  u32 leading_tokens;
  u32 early_rows;  // which the first pass folds

  constexpr u32 features() const { return operands[1].rows; }
  constexpr u32 rows() const { return operands[0].rows + features(); }

  constexpr OperandRow row_at(u32 place) const {
    if (place < leading_tokens) return {0, place};
    if (place < leading_tokens + features()) return {1, place - leading_tokens};
    return {0, place - features()};
  }

  constexpr u32 early_rows_of(int side) const {
    const u32 early_features =
        smaller(early_rows - smaller(early_rows, leading_tokens), features());
    return side == 1 ? early_features : early_rows - early_features;
  }
};

}  // namespace truetile::kernels
