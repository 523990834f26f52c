// The tiles of Hopper's GEMM kernels, and the cost model that chooses among them.
#pragma once

#include "ops/gemm/plan.hpp"

namespace truetile::gpu::sm90 {

using kernels::sm90::Gemm;
using kernels::sm90::GemmConfig;
using kernels::sm90::GemmTiling;

// Only the widest loads enough activations for a pair of CTAs to gain by sharing them.
inline constexpr std::array kTokenTiles = {32, 64, 128, 256};

GemmConfig skinny_gemm(Format weights);
GemmConfig wide_gemm(Format weights, int tokens, int cluster_size);
GemmConfig fp8_gemm(int cluster_size);

GemmConfig best_wide_gemm(const ScaledMmProblem& problem, int sms);
int best_splits(const ScaledMmProblem& problem, const GemmConfig& config, int sms);
bool pair_pays(const ScaledMmProblem& problem, const GemmConfig& single, int sms);
bool folding_pays(const ScaledMmProblem& problem, int sms);

struct GemmGrid {
  GemmTiling tiling;
  std::int64_t ctas;
  int pass_features = 0;  // of the skinny kernel
};

GemmGrid gemm_grid(const ScaledMmProblem& problem, const GemmConfig& config, int splits, int sms);

// The first pass folds as few rows as let the GEMM fold the rest before it needs them.
void order_folding(kernels::FoldParams& params, const ScaledMmProblem& problem,
                   const GemmConfig& config, const GemmGrid& grid);

}  // namespace truetile::gpu::sm90
