// TMA descriptions of (batch, rows, heads, columns) tensors of bytes, 16-bit elements or floats.
#pragma once

#include "common/types.hpp"
#include "truetile/tensor.hpp"

namespace truetile::runtime {

// Whether rows are contiguous and every one of them starts on a 16-byte boundary.
bool tma_can_address(const TensorView& tensor);

// A box is `box_rows` by `box_columns` of one head, swizzled over its width of 64 or 128 bytes.
// `sliding` maps a packed tensor through its sliding view: see kernels::kSlidingRows.
// With `fetches_256_bytes`, a miss in L2 fetches the neighbouring line too.
kernels::TensorMap tensor_map(const TensorView& tensor, bool sliding, int box_rows, int box_columns,
                              bool fetches_256_bytes = false);

}  // namespace truetile::runtime
