#include "plan/gemm_catalogue.hpp"

#include <bit>

#include "base/text.hpp"
#include "ops/quantize/problem.hpp"

namespace truetile::plan {
namespace {

using kernels::Format;

struct Source {
  const char* name;
  const char* type;
  const char* params;
};

// In the order of Gemm.
constexpr std::array<Source, 3> kSources = {{{"skinny", "SkinnyGemm", "SkinnyParams"},
                                             {"wide", "WideGemm", "GemmParams"},
                                             {"fp8", "Fp8Gemm", "GemmParams"}}};

}  // namespace

GemmConfig skinny_gemm(Format weights) {
  return {.kernel = Gemm::skinny, .format = weights, .tokens = kernels::sm90::kSkinnyTokens};
}

// The activations get from 16 stages down to 4, and the weights what is left.
GemmConfig wide_gemm(Format weights, int tokens, int cluster_size) {
  GemmConfig config = {.format = weights,
                       .tokens = tokens,
                       .cluster_size = cluster_size,
                       .weight_stages = 16,
                       .token_stages = 4 * std::countr_zero(512U / tokens)};
  while (config.shared_bytes() > kernels::sm90::kMaxSharedBytes) --config.weight_stages;
  return config;
}

GemmConfig fp8_gemm(int cluster_size) {
  return {.kernel = Gemm::fp8,
          .tokens = kTokenTiles.back(),
          .cluster_size = cluster_size,
          .weight_stages = 4,
          .token_stages = 4};
}

Traits traits_of(const GemmConfig& config) { return {kSm90, config.cluster_size == 2}; }

// The size of a cluster is given at launch, since it may be the number of splits of K.
KernelSpec spec_of(const GemmConfig& config) {
  const Source& source = kSources[static_cast<std::size_t>(config.kernel)];
  const std::string_view format = format_name(config.format);
  return {
      .name = text("sm90_gemm_", source.name, config.kernel == Gemm::fp8 ? "" : text("_", format),
                   "_m", config.tokens, config.cluster_size == 2 ? "_2cta" : ""),
      .header = text("gemm/sm90_", source.name, ".cuh"),
      .type = text("sm90::", source.type, "<sm90::GemmConfig{.kernel = sm90::Gemm::", source.name,
                   ", .format = Format::", format, ", .tokens = ", config.tokens,
                   ", .cluster_size = ", config.cluster_size, ", .weight_stages = ",
                   config.weight_stages, ", .token_stages = ", config.token_stages, "}>"),
      .params = text("sm90::", source.params),
      .threads = config.threads(),
      .shared_bytes = config.shared_bytes()};
}

std::vector<KernelSpec> gemm_kernels() {
  std::vector<KernelSpec> specs = {spec_of(fp8_gemm(1)), spec_of(fp8_gemm(2))};
  for (const Format format : kernels::kFormats) {
    specs.push_back(spec_of(skinny_gemm(format)));
    for (const int tokens : kTokenTiles) specs.push_back(spec_of(wide_gemm(format, tokens, 1)));
    specs.push_back(spec_of(wide_gemm(format, kTokenTiles.back(), 2)));
  }
  return specs;
}

}  // namespace truetile::plan
