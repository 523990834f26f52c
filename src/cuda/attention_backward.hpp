#pragma once

#include "ops/attention/problem.hpp"

namespace truetile::cuda {

void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors,
                        const Execution& execution);

}  // namespace truetile::cuda
