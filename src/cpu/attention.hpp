// Both passes accumulate in float32, and give the same bits on any number of threads. The offsets
// of a packed batch must be valid.
#pragma once

#include "plan/attention_problem.hpp"
#include "plan/mla_problem.hpp"

namespace truetile::cpu {

void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs);

// The lengths, and the ids of the pages that a query needs, must be valid too.
void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs);
void mla_decode(const MlaProblem& problem, const AttentionOutputs& outputs);

void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors);

}  // namespace truetile::cpu
