#pragma once

#include "ops/paged/problem.hpp"
#include "paged/params.hpp"
#include "truetile/execution.hpp"

namespace truetile::cuda {

// Every row of the caches starts on a multiple of 16 bytes, or the pool is empty.
kernels::AppendedSide appended_side(const AppendedRows& part);

void append_kv(const AppendProblem& problem, const Execution& execution);

}  // namespace truetile::cuda
