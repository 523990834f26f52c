#pragma once

#include "ops/attention/problem.hpp"

namespace truetile::cuda {

void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs, const Execution& execution);

}  // namespace truetile::cuda
