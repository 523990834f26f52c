// Choosing a forward kernel and dividing a problem among its blocks.
#pragma once

#include <cstdint>

#include "plan/attention_problem.hpp"
#include "plan/catalogue.hpp"

namespace truetile::plan {

Ranking<ForwardConfig> rank_forward(const AttentionProblem& problem, const Target& target,
                                    const Settings& settings);

kernels::TileOrder order_tiles(const AttentionProblem& problem, const ForwardConfig& config,
                               int clusters, std::int64_t l2_bytes);

kernels::ScoreParams score_params(const AttentionProblem& problem, const ForwardConfig& config);

}  // namespace truetile::plan
