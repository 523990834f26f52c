// TMA descriptions of (batch, rows, heads, columns) tensors of bytes, 16-bit elements or floats.
#pragma once

#include "core/types.hpp"
#include "truetile/tensor.hpp"

namespace truetile::runtime {

// Whether rows are contiguous and every one of them starts on a 16-byte boundary.
bool tma_can_address(const TensorView& tensor);

struct Fetch {
  int box_heads = 1;
  bool in_pairs_of_lines = false;  // a miss in L2 fetches 256 bytes
  int box_batches = 1;
};

// A box is `box_rows` by `box_columns` of each head, swizzled over its width of 64 or 128 bytes.
// `sliding` maps a packed tensor through its sliding view: see kernels::kSlidingRows.
kernels::TensorMap tensor_map(int arch, const TensorView& tensor, bool sliding, int box_rows,
                              int box_columns, Fetch fetch = {});

}  // namespace truetile::runtime
