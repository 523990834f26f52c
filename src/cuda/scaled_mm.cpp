#include "cuda/scaled_mm.hpp"

#include "base/text.hpp"

namespace truetile::cuda {

void scaled_mm(const ScaledMmProblem&, const TensorView&, const Execution&) {
  fail<Unsupported>("scaled_mm has no GPU kernel yet");
}

}  // namespace truetile::cuda
