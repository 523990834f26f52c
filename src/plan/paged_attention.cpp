#include "plan/paged_attention.hpp"

#include <array>

#include "base/text.hpp"
#include "plan/attention_tiling.hpp"
#include "plan/catalogue.hpp"

namespace truetile::plan {
namespace {

using kernels::Element;

struct PagedTile {
  PagedConfig wide_cache;
  PagedConfig fp8_cache;
};

// An e4m3 cache needs shared memory to land in, and registers for the warpgroup that widens it.
// clang-format off
constexpr std::array<PagedTile, 5> kPagedTiles = {{
    {{{.head_dim =  64, .value_dim =  64, .block_keys = 128, .stages = 4}},
     {{.head_dim =  64, .value_dim =  64, .block_keys = 128}, 4}},
    {{{.head_dim = 128, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 136}},
     {{.head_dim = 128, .value_dim = 128, .block_keys = 128}, 2}},
    {{{.head_dim = 192, .value_dim = 128, .block_keys = 128}},
     {{.head_dim = 192, .value_dim = 128, .block_keys =  64}, 4}},
    {{{.head_dim = 192, .value_dim = 192, .block_keys =  96}},
     {{.head_dim = 192, .value_dim = 192, .block_keys =  64}, 3}},
    {{{.head_dim = 256, .value_dim = 256, .block_keys =  64}},
     {{.head_dim = 256, .value_dim = 256, .block_keys =  32, .stages = 3}, 4}},
}};
// clang-format on

PagedConfig paged_variant_of(const PagedTile& tile, bool fp8, Element element,
                             bool modifies_scores) {
  PagedConfig config = fp8 ? tile.fp8_cache : tile.wide_cache;
  config.forward.element = element;
  config.forward.alibi = modifies_scores;
  config.forward.q_in_registers &= !modifies_scores;
  return config;
}

}  // namespace

Traits traits_of(const PagedConfig& /*config*/) { return {kSm90}; }

KernelSpec spec_of(const PagedConfig& config) {
  const ForwardConfig& forward = config.forward;
  return {
      .name = text("sm90_paged_attention_", forward.element == Element::float16 ? "fp16" : "bf16",
                   config.fp8() ? "_e4m3" : "", "_d", forward.head_dim, "_v", forward.value_dim,
                   forward.alibi ? "_softcap_alibi" : ""),
      .header = "paged/sm90_attention.cuh",
      .type = text("sm90::PagedAttention<sm90::PagedConfig{", source_of(forward), ", ",
                   config.fp8_stages, "}>"),
      .params = "PagedParams",
      .threads = config.threads(),
      .shared_bytes = config.shared_bytes()};
}

std::vector<KernelSpec> paged_kernels() {
  constexpr int kVariants = 8;
  std::vector<KernelSpec> specs;
  for (const PagedTile& tile : kPagedTiles) {
    for (int bits = 0; bits < kVariants; ++bits) {
      const Element element = (bits & 1) != 0 ? Element::float16 : Element::bfloat16;
      specs.push_back(spec_of(paged_variant_of(tile, (bits & 2) != 0, element, (bits & 4) != 0)));
    }
  }
  return specs;
}

Ranking<PagedKernel> rank_paged(const PagedProblem& problem, const Target& target,
                                const Settings& settings) {
  const AttentionProblem& attention = problem.attention;
  require_16_bits(attention);
  const bool modifies = modifies_scores(attention, problem.k_scale.constant);
  const bool fp8 = problem.k.dtype == DType::float8_e4m3fn;
  Ranking<PagedKernel> ranking;
  for (const PagedTile& tile : kPagedTiles) {
    const PagedConfig config = paged_variant_of(tile, fp8, element_of(attention.dtype), modifies);
    if (config.forward.head_dim < attention.shape.head_dim ||
        config.forward.value_dim < attention.shape.value_dim)
      continue;
    ranking.push_back(
        {config,
         ranking.empty() ? "the smallest tile that holds these dims" : "a tile for larger dims",
         objection(traits_of(config), target, settings)});
  }
  rank_portable(ranking, portable_paged(problem), target, settings);
  return ranking;
}

PagedDivision divide(const PagedProblem& problem, const PagedKernel& kernel, int multiprocessors) {
  const auto tile = std::visit([](const auto& config) { return config.tile(); }, kernel);
  const int blocks = std::holds_alternative<PagedConfig>(kernel) ? 1 : kPortableBlocks;
  return divide_paged(problem, tile, tile.rows, true, blocks * multiprocessors);
}

}  // namespace truetile::plan
