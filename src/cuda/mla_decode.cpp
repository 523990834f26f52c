#include "cuda/mla_decode.hpp"

#include "base/text.hpp"

namespace truetile::cuda {

void mla_decode(const MlaProblem&, const AttentionOutputs&, const Execution&) {
  fail<Unsupported>("mla_decode has no GPU kernel");
}

}  // namespace truetile::cuda
