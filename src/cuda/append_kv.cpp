#include "cuda/append_kv.hpp"

#include "base/text.hpp"

namespace truetile::cuda {

void append_kv(const AppendProblem&, const Execution&) {
  fail<Unsupported>("append_kv has no GPU kernel yet");
}

}  // namespace truetile::cuda
