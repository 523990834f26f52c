#pragma once

#include "plan/attention_problem.hpp"

namespace truetile::cpu {

// Accumulates in float32, with a fixed amount of memory for each thread.
void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs);

void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors);

}  // namespace truetile::cpu
