// The kernels of the block-scaled product.
#pragma once

#include <array>
#include <variant>
#include <vector>

#include "gemm/params.hpp"
#include "plan/candidate.hpp"
#include "plan/portable_gemm.hpp"
#include "plan/rules.hpp"

namespace truetile::plan {

using kernels::sm90::Gemm;
using kernels::sm90::GemmConfig;

using ExactGemm = std::variant<GemmConfig, PortableGemmConfig>;

// Only the widest loads enough activations for a pair of blocks to gain by sharing them.
inline constexpr std::array kTokenTiles = {32, 64, 128, 256};

GemmConfig skinny_gemm(kernels::Format weights);
GemmConfig wide_gemm(kernels::Format weights, int tokens, int cluster_size);
GemmConfig fp8_gemm(int cluster_size);

Traits traits_of(const GemmConfig& config);
KernelSpec spec_of(const GemmConfig& config);

std::vector<KernelSpec> gemm_kernels();

}  // namespace truetile::plan
