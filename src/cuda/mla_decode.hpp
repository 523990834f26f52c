#pragma once

#include "ops/mla/problem.hpp"

namespace truetile::cuda {

void mla_decode(const MlaProblem& problem, const AttentionOutputs& outputs,
                const Execution& execution);

}  // namespace truetile::cuda
