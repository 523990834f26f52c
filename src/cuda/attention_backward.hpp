#pragma once

#include "plan/attention_problem.hpp"

namespace truetile::cuda {

void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors,
                        const Execution& execution);

}  // namespace truetile::cuda
