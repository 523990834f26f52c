#include "plan/gemm_catalogue.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace truetile::plan {
namespace {

using kernels::Format;
using kernels::sm90::Route;

constexpr std::array kFormatNames = {"mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"};
constexpr std::array<std::pair<const char*, const char*>, 3> kRoutes = {
    {{"exact", "ExactGemm"}, {"fp8", "Fp8Gemm"}, {"skinny", "SkinnyGemm"}}};

}  // namespace

// Activations come from the L2 cache and need little depth. The weights get the rest.
GemmConfig exact_gemm(Format weights, int tokens, int cluster_blocks) {
  GemmConfig config = {.format = weights,
                       .tokens = tokens,
                       .cluster_blocks = cluster_blocks,
                       .weight_stages = 16,
                       .token_stages = tokens >= 256 ? 4 : tokens == 128 ? 6 : 8};
  while (config.shared_bytes() > kernels::sm90::kMaxSharedBytes) --config.weight_stages;
  return config;
}

GemmConfig fp8_gemm(int cluster_blocks) {
  return {.route = Route::fp8,
          .tokens = 256,
          .cluster_blocks = cluster_blocks,
          .weight_stages = 4,
          .token_stages = 4};
}

Traits traits_of(const GemmConfig& config) { return {kSm90, config.cluster_blocks == 2}; }

// The size of a cluster is given at launch, since it includes the splits of K.
KernelSpec spec_of(const GemmConfig& config) {
  const auto [route, type] = kRoutes[static_cast<std::size_t>(config.route)];
  const char* const format = kFormatNames[static_cast<std::size_t>(config.format)];
  return {.name = text("sm90_gemm_", route, config.route == Route::fp8 ? "" : text("_", format), "_m",
                       config.tokens, config.cluster_blocks == 2 ? "_2cta" : ""),
          .header = text("sm90/gemm/", route, ".cuh"),
          .type = text("sm90::", type, "<sm90::GemmConfig{.route = sm90::Route::", route,
                       ", .format = Format::", format, ", .tokens = ", config.tokens,
                       ", .cluster_blocks = ", config.cluster_blocks,
                       ", .weight_stages = ", config.weight_stages,
                       ", .token_stages = ", config.token_stages, ", .knob = ", config.knob, "}>"),
          .params = config.route == Route::skinny ? "sm90::SkinnyParams" : "sm90::GemmParams",
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes()};
}

std::vector<KernelSpec> gemm_kernels() {
  std::vector<KernelSpec> specs = {spec_of(fp8_gemm(1)), spec_of(fp8_gemm(2))};
  for (const Format format : {Format::mxfp8, Format::mxfp8_e5m2, Format::mxfp4, Format::nvfp4}) {
    for (const int tokens : kTokenTiles) {
      specs.push_back(spec_of(exact_gemm(format, tokens, 1)));
      if (tokens >= kFewestTokensForPairs) specs.push_back(spec_of(exact_gemm(format, tokens, 2)));
    }
  }
  return specs;
}

}  // namespace truetile::plan
