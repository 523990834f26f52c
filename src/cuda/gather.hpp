#pragma once

#include "runtime/stream.hpp"
#include "truetile/tensor.hpp"

namespace truetile::cuda {

// The rank-4, 16-bit tensor itself if TMA can address it, else a contiguous copy in scratch.
TensorView addressable(const TensorView& tensor, runtime::Stream& stream);

}  // namespace truetile::cuda
