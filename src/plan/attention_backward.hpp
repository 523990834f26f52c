// Choosing the backward kernels.
#pragma once

#include "plan/attention_tiling.hpp"
#include "plan/catalogue.hpp"

namespace truetile::plan {

// The kernels that give dK and dV. Unless the one that serves is fused, a query pass follows.
Ranking<BackwardKernel> rank_key_passes(const AttentionProblem& problem, const Target& target,
                                        const Settings& settings);

Ranking<BackwardKernel> rank_query_passes(const AttentionProblem& problem, const Target& target,
                                          const Settings& settings);

kernels::sm90::Pass pass_of(const BackwardKernel& kernel);
TileShape tile_of(const BackwardKernel& kernel);

// A KV head's query heads are shared out among blocks if its key tiles alone cannot fill the GPU.
kernels::HeadSplit split_heads(const AttentionProblem& problem, const BackwardKernel& key_pass,
                               int multiprocessors);

}  // namespace truetile::plan
