#pragma once

#include "plan/gemm_catalogue.hpp"
#include "plan/scaled_mm_problem.hpp"

namespace truetile::plan {

// The rows of the widened activations: float16 ones become two terms.
std::int64_t widened_rows(const ScaledMmProblem& problem);

struct GemmGrid {
  kernels::sm90::GemmTiling tiling;
  unsigned blocks;
  int pass_features = 0;  // of the skinny kernel
};

GemmGrid gemm_grid(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
                   int multiprocessors);

}  // namespace truetile::plan
