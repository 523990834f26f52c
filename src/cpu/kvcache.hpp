// No request may have a fault, and the pages that it needs must lie in the pool.
#pragma once

#include "plan/kvcache_problem.hpp"

namespace truetile::cpu {

void step_cache(const KvCacheProblem& problem, KvCacheProblem::Scratch scratch);
void kvcache_attention(const KvCacheProblem& problem, const AttentionOutputs& outputs);

}  // namespace truetile::cpu
