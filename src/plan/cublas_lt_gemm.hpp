// cuBLASLt's block-scaled product, as an entry of the catalogue.
#pragma once

#include "ops/gemm/problem.hpp"
#include "plan/candidate.hpp"
#include "plan/rules.hpp"

namespace truetile::plan {

// What one self-check covers. The library chooses among its own kernels at each call.
struct CublasLtGemm {
  kernels::Format a;
  kernels::Format b;
  bool bias;

  bool operator==(const CublasLtGemm&) const = default;
};

Traits traits_of(const CublasLtGemm& config);

// Only a name, since there is nothing to compile.
KernelSpec spec_of(const CublasLtGemm& config);

// At most one candidate, which comes before those of rank_exact(). There is none before Blackwell,
// or for 16-bit activations.
Ranking<CublasLtGemm> rank_cublas_lt(const ScaledMmProblem& problem, const Target& target,
                                     const Settings& settings);

}  // namespace truetile::plan
