#pragma once

#include "ops/quantize/problem.hpp"
#include "runtime/stream.hpp"
#include "truetile/tensor.hpp"

namespace truetile::cuda {

// The rank-4, 16-bit tensor itself if TMA can address it, else a contiguous copy in scratch.
TensorView addressable(const TensorView& tensor, runtime::Stream& stream);

// A tensor that is not empty, as a matrix: its last axis, with stride 1, by all the others. Every
// row starts on a multiple of `alignment` bytes. Where the layout allows no such view, the result
// is a contiguous copy in scratch, for which a row's bytes must be a multiple of `alignment`.
TensorView as_matrix(const TensorView& tensor, int alignment, runtime::Stream& stream);

// The same for a quantised tensor, whose data gets the `alignment`. Swizzled scales start on a
// word.
kernels::BlockMatrix as_matrix(const Quantized& tensor, int alignment, runtime::Stream& stream);

}  // namespace truetile::cuda
