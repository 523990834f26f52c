// Both passes accumulate in float32, and give the same bits on any number of threads. The offsets
// of a packed batch must be valid.
#pragma once

#include "plan/attention_problem.hpp"

namespace truetile::cpu {

void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs);

void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors);

}  // namespace truetile::cpu
