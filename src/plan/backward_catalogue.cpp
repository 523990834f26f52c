#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "plan/catalogue.hpp"

namespace truetile::plan {
namespace {

using kernels::Element;
using kernels::sm90::Pass;

constexpr int kLongBand = 6144;

// Measured on an H100. Above dim 128 a warpgroup's registers hold too few keys to fuse: the float32
// additions to dQ grow as the tile shrinks. Multicast pays only where a pass asks most of L2: with
// those additions at dim 128, and with the 64 keys of the pass by role.
// clang-format off
constexpr std::array<BackwardTiles, 6> kBackwardTiles = {{
    {.queries = {{.head_dim = 64, .value_dim = 64, .warpgroups = 3, .block_columns = 96, .head_stages = 3, .value_stages = 3, .staging_columns = 64}, kNever},
     .keys = {{.pass = Pass::dkdv, .head_dim = 64, .value_dim = 64, .block_columns = 112, .staging_columns = 64}, kNever},
     .fused = {{{.pass = Pass::fused, .head_dim = 64, .value_dim = 64, .block_columns = 128, .staging_columns = 64}, kNever}},
     .fused_from_keys = 768},
    {.queries = {{.head_dim = 96, .value_dim = 96, .warpgroups = 3, .block_columns = 64, .head_stages = 3, .value_stages = 3, .staging_columns = 96}, kNever},
     .keys = {{.pass = Pass::dkdv, .head_dim = 96, .value_dim = 96, .block_columns = 64, .head_stages = 3, .value_stages = 3, .held_head_dim = 96, .staging_columns = 96}, kNever}},
    {.queries = {{.head_dim = 128, .value_dim = 128, .block_columns = 128, .staging_columns = 128}, kNever},
     .keys = {{.pass = Pass::dkdv, .head_dim = 128, .value_dim = 128, .block_columns = 64, .head_stages = 3, .value_stages = 3, .staging_columns = 128}, kNever},
     .fused = {{{.pass = Pass::fused, .head_dim = 128, .value_dim = 128, .block_columns = 64, .staging_columns = 128}, kLongBand}},
     .fused_from_keys = 1536},
    {.queries = {{.head_dim = 192, .value_dim = 128, .block_columns = 64, .head_stages = 3, .value_stages = 3, .held_head_dim = 192, .staging_columns = 64}, kNever},
     .keys = {{.pass = Pass::dkdv_by_role, .head_dim = 192, .value_dim = 128, .block_columns = 64, .head_stages = 4, .value_stages = 4, .held_head_dim = 192, .held_value_dim = 128, .staging_columns = 64}, kLongBand}},
    {.queries = {{.head_dim = 192, .value_dim = 192, .block_columns = 64, .held_head_dim = 192, .staging_columns = 128}, kNever},
     .keys = {{.pass = Pass::dkdv_by_role, .head_dim = 192, .value_dim = 192, .block_columns = 64, .head_stages = 4, .value_stages = 4, .held_head_dim = 192, .held_value_dim = 192, .staging_columns = 64}, kLongBand}},
    {.queries = {{.head_dim = 256, .value_dim = 256, .block_columns = 64, .value_stages = 1, .held_head_dim = 80}, kNever},
     .keys = {{.pass = Pass::dkdv_by_role, .head_dim = 256, .value_dim = 256, .block_columns = 48, .head_stages = 3, .held_head_dim = 160, .held_value_dim = 160, .staging_columns = 64}, kLongBand}},
}};
// clang-format on

struct PassNames {
  const char* kernel;
  const char* header;
  const char* type;
};

// In the order of Pass.
constexpr std::array<PassNames, 4> kPassNames = {{
    {"dq", "attention/sm90_backward_dq.cuh", "BackwardDq"},
    {"dkdv", "attention/sm90_backward_dkdv.cuh", "BackwardDkdv"},
    {"dkdv", "attention/sm90_backward_dkdv_by_role.cuh", "BackwardDkdvByRole"},
    {"fused", "attention/sm90_backward_fused.cuh", "BackwardFused"},
}};

// Softcap, ALiBi and dropout need the registers. Streamed residents then need room again.
BackwardConfig holding_no_rows(BackwardConfig config) {
  config.held_head_dim = config.held_value_dim = 0;
  while (config.shared_bytes() > kernels::sm90::kMaxSharedBytes)
    --(config.head_stages > config.value_stages ? config.head_stages : config.value_stages);
  return config;
}

}  // namespace

const BackwardTiles& backward_tiles(int head_dim, int value_dim) {
  return *std::ranges::find_if(kBackwardTiles, [&](const BackwardTiles& tiles) {
    return tiles.keys.config.head_dim >= head_dim && tiles.keys.config.value_dim >= value_dim;
  });
}

BackwardConfig variant_of(const BackwardTile& tile, Element element, int cluster_size,
                          bool modifies_scores) {
  BackwardConfig config = tile.config;
  config.element = element;
  config.cluster_size = cluster_size;
  config.modifies_scores = modifies_scores;
  return modifies_scores ? holding_no_rows(config) : config;
}

BackwardConfig with_dropout(const BackwardTile& tile, Element element) {
  BackwardConfig config = variant_of(tile, element, 1, false);
  config.dropout = true;
  return holding_no_rows(config);
}

Traits traits_of(const BackwardConfig& config) { return {kSm90, config.cluster_size == 2}; }

KernelSpec spec_of(const BackwardConfig& config) {
  const bool half = config.element == Element::float16;
  const auto pass = static_cast<int>(config.pass);
  const PassNames& names = kPassNames[pass];
  return {
      .name = text("sm90_attention_backward_", names.kernel, "_", half ? "fp16" : "bf16", "_d",
                   config.head_dim, "_v", config.value_dim, "_", config.cta_rows(), "x",
                   config.block_columns, config.modifies_scores ? "_softcap_alibi" : "",
                   config.dropout ? "_dropout" : "", config.cluster_size == 2 ? "_2cta" : ""),
      .header = names.header,
      .type = text(
          "sm90::", names.type, "<sm90::BackwardConfig{.element = Element::",
          half ? "float16" : "bfloat16", ", .pass = sm90::Pass{", pass,
          "}, .head_dim = ", config.head_dim, ", .value_dim = ", config.value_dim,
          ", .warpgroups = ", config.warpgroups, ", .block_columns = ", config.block_columns,
          ", .head_stages = ", config.head_stages, ", .value_stages = ", config.value_stages,
          ", .cluster_size = ", config.cluster_size, ", .held_head_dim = ", config.held_head_dim,
          ", .held_value_dim = ", config.held_value_dim,
          ", .staging_columns = ", config.staging_columns,
          ", .modifies_scores = ", config.modifies_scores, ", .dropout = ", config.dropout, "}>"),
      .params = "sm90::BackwardParams",
      .threads = config.threads(),
      .shared_bytes = config.shared_bytes(),
      .cluster_size = config.cluster_size};
}

std::vector<KernelSpec> backward_kernels() {
  constexpr int kVariants = 8;
  std::vector<KernelSpec> specs;
  for (const BackwardTiles& tiles : kBackwardTiles) {
    for (int bits = 0; bits < kVariants; ++bits) {
      const bool modifies_scores = (bits & 4) != 0;
      const Element element = (bits & 1) != 0 ? Element::float16 : Element::bfloat16;
      const auto add = [&](const BackwardTile& tile) {
        specs.push_back(
            spec_of(variant_of(tile, element, (bits & 2) != 0 ? 2 : 1, modifies_scores)));
        if (bits < 2 && tile.config.pass != Pass::fused)
          specs.push_back(spec_of(with_dropout(tile, element)));
      };
      add(tiles.queries);
      add(tiles.keys);
      if (const auto& fused = tiles.fused; fused && !modifies_scores) add(*fused);
    }
  }
  return specs;
}

}  // namespace truetile::plan
