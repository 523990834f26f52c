// Choosing a forward kernel.
#pragma once

#include "ops/attention/problem.hpp"
#include "plan/catalogue.hpp"

namespace truetile::plan {

Ranking<ForwardKernel> rank_forward(const AttentionProblem& problem, const Target& target,
                                    const Settings& settings);

}  // namespace truetile::plan
