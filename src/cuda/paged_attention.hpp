#pragma once

#include "plan/paged_problem.hpp"

namespace truetile::cuda {

// Every row of the caches starts on a multiple of 16 bytes and is one long, or the pool is empty.
void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs,
                     const Execution& execution);

}  // namespace truetile::cuda
