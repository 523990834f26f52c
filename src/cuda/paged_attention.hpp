#pragma once

#include <functional>

#include "ops/paged/problem.hpp"
#include "runtime/stream.hpp"

namespace truetile::cuda {

// Runs once the call can no longer be refused, and returns the problem with its scratch in place.
using Preparation = std::function<PagedProblem(runtime::Stream&)>;

// Every row of the caches starts on a multiple of 16 bytes and is one long, or the pool is empty.
void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs,
                     const Execution& execution, const Preparation& prepare = {});

}  // namespace truetile::cuda
