// The small, awkward problems on which the quantising kernels prove themselves.
#pragma once

#include <functional>
#include <string>

#include "cuda/placement.hpp"
#include "ops/quantize/problem.hpp"
#include "truetile/block_scaled.hpp"

namespace truetile::cuda {

using QuantizeBackend = std::function<void(const TensorView&, const Quantized&, Rounding)>;
using QuantizedReader = std::function<void(const Quantized&, const TensorView&)>;

// Each says how the back end's bits differ from those of the CPU; empty if they do not.
std::string try_quantize(const Placement& place, DType dtype, const QuantizeBackend& backend);
std::string try_dequantize(const Placement& place, const QuantizedReader& backend);
std::string try_convert_scales(const Placement& place, const QuantizedReader& backend);

}  // namespace truetile::cuda
