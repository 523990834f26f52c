#pragma once

#include "plan/append_problem.hpp"
#include "truetile/execution.hpp"

namespace truetile::cuda {

// Every row of the caches starts on a multiple of 16 bytes, or the pool is empty.
void append_kv(const AppendProblem& problem, const Execution& execution);

}  // namespace truetile::cuda
