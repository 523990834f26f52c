#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "truetile/execution.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

/// Query i sees key j if starts[.., i, m] <= j < ends[.., i, m] for some m. The intervals may be
/// empty, overlap and pass the keys.
struct Intervals {
  TensorView starts;  ///< (batch, heads, queries, intervals), int32 or int64, with any strides
  TensorView ends;
  std::int64_t keys = 0;
};

/// The tensor is (batch, heads, queries, keys), boolean, with any strides; true is visible. In
/// either form, an axis of size 1 serves every batch, head or query. So does a tensor's single key.
using MaskSource = std::variant<TensorView, Intervals>;

/// Which keys each query sees, in the form that attention() reads. Only make_mask() fills it in.
struct Mask {
  TensorView elements;
  TensorView key_blocks;
  TensorView query_blocks;
  std::int64_t keys = 0;
};

/// The memory that make_mask() needs.
std::size_t mask_bytes(const MaskSource& source);

/// Builds a mask in `memory`, which lies on the source's device and is aligned to 4 bytes. On a GPU
/// it only enqueues work. The mask does not refer to its source.
Mask make_mask(const MaskSource& source, void* memory, const Execution& execution = {});

}  // namespace truetile
