// Views of a caller's tensors that kernels can read. Where a layout allows none, it is a copy.
#pragma once

#include "dispatch/launches.hpp"
#include "ops/quantize/problem.hpp"

namespace truetile::gpu {

extern const AuxiliaryKernel kGather;

// Copies the tensor to `destination`, where it is contiguous.
TensorView gather(const TensorView& source, void* destination, Launches& launches);

// The rank-4 tensor itself if TMA can address it, else a contiguous copy in scratch.
TensorView addressable(const TensorView& tensor, Launches& launches);

// A tensor that is not empty, as a matrix: its last axis, with stride 1, by all the others. Every
// row starts on a multiple of `alignment` bytes. Where the layout allows no such view, the result
// is a contiguous copy in scratch, for which a row's bytes must be a multiple of `alignment`.
TensorView as_matrix(const TensorView& tensor, int alignment, Launches& launches);

// The same for a quantised tensor, whose data gets the `alignment`. Swizzled scales start on a
// word.
kernels::BlockMatrix as_matrix(const Quantized& tensor, int alignment, Launches& launches);

// Results are never copied, so their layout must be one that the kernels can write.
void require_writable(const char* name, const TensorView& result);

}  // namespace truetile::gpu
