// The portable kernels of the block-scaled product: which exist, and which suits a problem.
#pragma once

#include <vector>

#include "gemm/params.hpp"
#include "ops/gemm/problem.hpp"
#include "plan/candidate.hpp"
#include "plan/rules.hpp"

namespace truetile::plan {

using PortableGemmConfig = kernels::sm80::GemmConfig;

Traits traits_of(const PortableGemmConfig& config);
KernelSpec spec_of(const PortableGemmConfig& config);

std::vector<KernelSpec> portable_gemm_kernels();

// Every tile for the problem's weights, fastest first.
std::vector<PortableGemmConfig> portable_gemms(const ScaledMmProblem& problem, int multiprocessors);

struct PortableGemmTiling {
  int token_tiles;
  int feature_tiles;
  int steps;

  std::int64_t blocks() const { return std::int64_t{token_tiles} * feature_tiles; }
};

PortableGemmTiling tiling_of(const ScaledMmProblem& problem, const PortableGemmConfig& config);

}  // namespace truetile::plan
