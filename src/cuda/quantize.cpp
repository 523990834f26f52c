#include "cuda/quantize.hpp"

#include "base/text.hpp"

namespace truetile::cuda {

void quantize(const TensorView&, const Quantized&, Rounding, const Execution&) {
  fail<Unsupported>("quantize has no GPU kernel yet");
}

void dequantize(const Quantized&, const TensorView&, const Execution&) {
  fail<Unsupported>("dequantize has no GPU kernel yet");
}

void convert_scales(const Quantized&, const TensorView&, const Execution&) {
  fail<Unsupported>("convert_scales has no GPU kernel yet");
}

}  // namespace truetile::cuda
