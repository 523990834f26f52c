// Chooses the kernels of a block-scaled product, and divides their work.
#pragma once

#include "ops/gemm/problem.hpp"
#include "plan/gemm_catalogue.hpp"

namespace truetile::plan {

// Up to this many take no scratch in proportion to the weights.
inline constexpr std::int64_t kMostTokensWithoutScratch = 128;

// The most of K that the tensor cores may sum by themselves, since they truncate as they add.
constexpr int part_depth(DType result) {
  if (result == DType::float32) return 2048;
  return result == DType::float16 ? 16384 : 32768;
}

// The rows of the widened activations: float16 ones become two terms.
std::int64_t widened_rows(const ScaledMmProblem& problem);

// Hopper's kernels, and behind them the portable ones.
Ranking<ExactGemm> rank_exact(const ScaledMmProblem& problem, const Target& target,
                              const Settings& settings);

// Empty unless the call asks for the fast route, and that can pay.
Ranking<GemmConfig> rank_fp8(const ScaledMmProblem& problem, const Target& target,
                             const Settings& settings);

struct GemmGrid {
  kernels::sm90::GemmTiling tiling;
  unsigned blocks;
  int pass_features = 0;  // of the skinny kernel
};

int best_splits(const ScaledMmProblem& problem, const GemmConfig& config, int multiprocessors);

GemmGrid gemm_grid(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
                   int multiprocessors);

// As in kernels::FoldParams.
struct FoldOrder {
  unsigned leading_tokens;
  unsigned early_rows;
};

// The first pass folds as few rows as let the product fold the rest before it needs them.
FoldOrder fold_order(const ScaledMmProblem& problem, const GemmConfig& config,
                     const GemmGrid& grid);

}  // namespace truetile::plan
