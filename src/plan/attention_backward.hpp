// Choosing the backward kernels.
#pragma once

#include "plan/attention_problem.hpp"
#include "plan/catalogue.hpp"

namespace truetile::plan {

// The kernels that give dK and dV. Unless the one that serves is fused, a query pass follows.
Ranking<BackwardConfig> rank_key_passes(const AttentionProblem& problem, const Target& target,
                                        const Settings& settings);

Ranking<BackwardConfig> rank_query_passes(const AttentionProblem& problem, const Target& target,
                                          const Settings& settings);

// A KV head's query heads are shared out among blocks if its key tiles alone cannot fill the GPU.
kernels::sm90::HeadSplit split_heads(const AttentionProblem& problem,
                                     const BackwardConfig& key_pass, int multiprocessors);

}  // namespace truetile::plan
