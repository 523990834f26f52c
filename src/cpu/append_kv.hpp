#pragma once

#include "plan/append_problem.hpp"

namespace truetile::cpu {

// Each slot must be in the pool, or -1. Of tokens with the same slot, the last stays.
void append_kv(const AppendProblem& problem);

}  // namespace truetile::cpu
