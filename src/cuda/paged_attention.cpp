#include "cuda/paged_attention.hpp"

#include "base/text.hpp"

namespace truetile::cuda {

void paged_attention(const PagedProblem&, const AttentionOutputs&, const Execution&) {
  fail<Unsupported>("paged_attention has no GPU kernel yet");
}

}  // namespace truetile::cuda
