// The kernels of the block-scaled product.
#pragma once

#include <array>
#include <vector>

#include "plan/candidate.hpp"
#include "plan/rules.hpp"
#include "sm90/gemm/config.hpp"

namespace truetile::plan {

using kernels::sm90::GemmConfig;

inline constexpr std::array kTokenTiles = {16, 32, 64, 128, 256};

// With fewer tokens, the activations are too small to be worth sharing.
inline constexpr int kFewestTokensForPairs = 64;

GemmConfig exact_gemm(kernels::Format weights, int tokens, int cluster_blocks);
GemmConfig fp8_gemm(int cluster_blocks);

Traits traits_of(const GemmConfig& config);
KernelSpec spec_of(const GemmConfig& config);

std::vector<KernelSpec> gemm_kernels();

}  // namespace truetile::plan
