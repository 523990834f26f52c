#pragma once

#include "ops/kvcache/problem.hpp"

namespace truetile::cuda {

void kvcache_attention(const KvCacheProblem& problem, const AttentionOutputs& outputs,
                       const Execution& execution);

}  // namespace truetile::cuda
