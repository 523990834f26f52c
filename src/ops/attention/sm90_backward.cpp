// Hopper's backward kernels: their tuned tiles, which of them suits a problem, and their launches.
#include <algorithm>

#include "dispatch/config_source.hpp"
#include "ops/attention/sm90.hpp"

namespace truetile::gpu::sm90 {
namespace {

using kernels::sm90::BackwardConfig;
using kernels::sm90::Pass;

// The fused kernel draws dropout's mask once, where two kernels draw it twice.
constexpr int kFusedDropoutKeys = 384;

// Of a block, where a dKdV kernel holds their log sums in registers.
constexpr int kMostQueriesWithLogSums = 112;

// A tuned shape of one backward kernel. The threshold is in columns seen by the average row.
struct BackwardTile {
  BackwardConfig config;
  int two_cta_from_width = 0;
};

struct BackwardTiles {
  BackwardTile dq;
  BackwardTile dkdv;
  std::optional<BackwardTile> fused = {};
  int fused_from_keys = kNever;  // seen by the average query
};

// Measured on an H100. Above dim 128 a warpgroup's registers hold too few keys to fuse: the float32
// additions to dQ grow as the tile shrinks. Multicast pays only where a kernel asks most of L2:
// with those additions at dim 128, and with the 64 keys of the kernel by role.
// clang-format off
constexpr std::array<BackwardTiles, 7> kBackwardTiles = {{
    {.dq = {{.head_dim = 64, .value_dim = 64, .warpgroups = 3, .block_columns = 96, .head_stages = 3, .value_stages = 3, .staging_columns = 64}, kNever},
     .dkdv = {{.pass = Pass::dkdv, .head_dim = 64, .value_dim = 64, .block_columns = 128, .staging_columns = 64}, kNever},
     .fused = {{{.pass = Pass::fused, .head_dim = 64, .value_dim = 64, .block_columns = 128, .staging_columns = 64}, kNever}},
     .fused_from_keys = 768},
    {.dq = {{.head_dim = 96, .value_dim = 96, .warpgroups = 3, .block_columns = 64, .head_stages = 3, .value_stages = 3, .staging_columns = 96}, kNever},
     .dkdv = {{.pass = Pass::dkdv, .head_dim = 96, .value_dim = 96, .block_columns = 64, .head_stages = 3, .value_stages = 3, .held_head_dim = 96, .staging_columns = 96}, kNever}},
    {.dq = {{.head_dim = 128, .value_dim = 128, .block_columns = 128, .staging_columns = 128}, kNever},
     .dkdv = {{.pass = Pass::dkdv, .head_dim = 128, .value_dim = 128, .block_columns = 64, .head_stages = 3, .value_stages = 3, .staging_columns = 128}, kNever},
     .fused = {{{.pass = Pass::fused, .head_dim = 128, .value_dim = 128, .block_columns = 64, .staging_columns = 64}, kLong}},
     .fused_from_keys = 1536},
    {.dq = {{.head_dim = 192, .value_dim = 128, .block_columns = 64, .head_stages = 3, .value_stages = 3, .held_head_dim = 192, .staging_columns = 64}, kNever},
     .dkdv = {{.pass = Pass::dkdv_by_role, .head_dim = 192, .value_dim = 128, .block_columns = 64, .head_stages = 4, .value_stages = 4, .held_head_dim = 192, .held_value_dim = 128, .staging_columns = 64}, kLong}},
    {.dq = {{.head_dim = 192, .value_dim = 192, .block_columns = 64, .held_head_dim = 192, .staging_columns = 128}, kNever},
     .dkdv = {{.pass = Pass::dkdv_by_role, .head_dim = 192, .value_dim = 192, .block_columns = 64, .head_stages = 4, .value_stages = 4, .held_head_dim = 192, .held_value_dim = 192, .staging_columns = 64}, kLong}},
    {.dq = {{.head_dim = 256, .value_dim = 256, .block_columns = 64, .value_stages = 1, .held_head_dim = 80}, kNever},
     .dkdv = {{.pass = Pass::dkdv_by_role, .head_dim = 256, .value_dim = 256, .block_columns = 48, .head_stages = 3, .held_head_dim = 160, .held_value_dim = 160, .staging_columns = 64}, kLong}},
    {.dq = {{.head_dim = 256, .value_dim = 256, .block_columns = 48, .value_stages = 1, .held_head_dim = 96, .dim_parts = 2}, kNever},
     .dkdv = {{.pass = Pass::dkdv_by_role, .head_dim = 256, .value_dim = 256, .block_columns = 48, .head_stages = 3, .held_head_dim = 128, .held_value_dim = 128, .dim_parts = 2}, kNever}},
}};

// The value pipeline carries dS, so `value_dim` is the tile's queries. A third consumer, or a
// cluster that shares K, changes a call's time by 2% at most.
constexpr auto kDqFromDsTiles = std::to_array<BackwardConfig>({
    {.pass = Pass::dq_from_ds, .head_dim = 192, .value_dim = 128, .block_columns = 64, .head_stages = 4, .value_stages = 4, .staging_columns = 192},
    {.pass = Pass::dq_from_ds, .head_dim = 256, .value_dim = 128, .block_columns = 64, .head_stages = 4, .value_stages = 4, .staging_columns = 128},
    {.pass = Pass::dq_from_ds, .head_dim = 256, .value_dim = 128, .block_columns = 64, .head_stages = 4, .value_stages = 4, .staging_columns = 128, .dim_parts = 2},
});

// For a mask or a bias: 128 rows, and blocks that divide 128.
constexpr auto kMaskedDqTiles = std::to_array<BackwardConfig>({
    {.head_dim =  64, .value_dim =  64, .block_columns = 128, .staging_columns = 64},
    {.head_dim = 128, .value_dim = 128, .block_columns = 128, .staging_columns = 64},
});
// clang-format on

class Backward final : public BackwardKernel {
 public:
  explicit Backward(const BackwardConfig& config)
      : BackwardKernel(
            {dispatch::kSm90, cluster_ctas(config) == 2},
            {config.element, head_dim_of(config), value_dim_of(config), config.dropout,
             config.modifies_scores && !config.masked, config.modifies_scores && !config.masked,
             config.modifies_scores && config.masked, config.pass == Pass::dq_from_ds,
             config.masked, config.bias == BiasForm::dense, config.bias == BiasForm::relative},
            {.gives = {!config.rows_are_keys() || config.pass == Pass::fused,
                       config.rows_are_keys()},
             .tile = {config.rows_are_keys(), config.cluster_rows(), cluster_ctas(config)},
             .overlaps_dkdv = config.pass == Pass::dq,
             .can_make_statistics = config.can_make_statistics(),
             .can_store_ds = config.can_store_ds(),
             .one_mask_a_tile = config.masked}),
        config(config) {}

  KernelSpec spec() const override {
    using Names = std::array<const char*, 3>;
    constexpr std::array kNamesOfPass = {Names{"dq", "dq", "Dq"}, Names{"dkdv", "dkdv", "Dkdv"},
                                         Names{"dkdv", "dkdv_by_role", "DkdvByRole"},
                                         Names{"fused", "fused", "Fused"},
                                         Names{"dq_from_ds", "dq_from_ds", "DqFromDs"}};
    const auto [kernel, file, type] = kNamesOfPass[static_cast<int>(config.pass)];
    return {.name = text(
                "sm90_attention_backward_", kernel, "_", short_name(config.element), "_d",
                head_dim_of(config), variant.reads_ds ? "" : text("_v", value_dim_of(config)), "_",
                config.cta_rows(), "x", config.block_columns, config.masked ? "_masked" : "",
                name_of(config.bias), config.modifies_scores ? "_softcap_alibi" : "",
                config.dropout ? "_dropout" : "", cluster_ctas(config) == 2 ? "_2cta" : ""),
            .header = text("attention/sm90_backward_", file, ".cuh"),
            .type = text("sm90::Backward", type, "<sm90::BackwardConfig", source_of(config), ">"),
            .params = "sm90::BackwardParams",
            .threads = config.threads(),
            .shared_bytes = config.shared_bytes(),
            .cluster_size = cluster_ctas(config)};
  }

  void launch(const BackwardCall& call, Launches& launches) const override {
    const AttentionMaps maps = {call.problem, launches};
    const int head_box = panel_columns(config.head_dim);
    const int value_box = panel_columns(config.value_dim);
    const int streamed_rows = config.block_columns / config.cluster_size;
    // An empty tensor has no map, and nothing of it will be loaded.
    const Pair& streamed = call.streamed.head.size() > 0 ? call.streamed : call.resident;

    kernels::sm90::BackwardParams params = {};
    params.resident_head = maps.input(call.resident.head, kWarpgroupRows, head_box);
    params.resident_value = maps.input(call.resident.value, kWarpgroupRows, value_box);
    params.streamed_head = maps.input(streamed.head, streamed_rows, head_box);
    params.streamed_value = maps.input(streamed.value, streamed_rows, value_box);
    params.stored_ds = call.stored_ds;
    params.gate = call.gate;
    if (config.bias != BiasForm::none) {
      params.bias =
          bias_source(call.problem,
                      config.rows_are_keys() ? config.block_columns : config.cta_rows(), launches);
    }
    if (call.query_sums)
      params.query_sums = maps.input(*call.query_sums, kWarpgroupRows, kernels::kSumPanelColumns);
    params.head_gradient =
        output_of(maps, call.gradients.head, config.head_dim, config.staging_columns);
    if (role.gives.dk_and_dv)
      params.value_gradient =
          output_of(maps, call.gradients.value, config.value_dim, config.staging_columns);
    if (const AttentionBackward* const tensors = call.makes_statistics_from;
        tensors != nullptr && tensors->residual) {
      const AttentionProblem& problem = call.problem;
      params.sources = {
          .out = rows_of(problem, tensors->out),
          .residual = rows_of<kernels::u8>(problem, swap_rows_and_heads(*tensors->residual)),
          .dout = rows_of(problem, tensors->dout),
          .lse = row_table(problem, static_cast<const float*>(tensors->lse.data))};
      if (tensors->dlse)
        params.sources.dlse = rows_of<float>(problem, swap_rows_and_heads(*tensors->dlse));
    }
    launch_with(params, call, launches);
  }

  const BackwardConfig config;
};

const Backward& backward(const BackwardTile& tile, Element element, int cluster_size,
                         bool modifies_scores, bool dropout = false) {
  BackwardConfig config = tile.config;
  config.element = element;
  config.cluster_size = cluster_size;
  config.modifies_scores = modifies_scores;
  config.dropout = dropout;
  // Softcap, ALiBi and dropout need the registers. Streamed residents then need room again.
  if (modifies_scores || dropout) {
    config.held_head_dim = config.held_value_dim = 0;
    if (config.pass == Pass::dkdv)
      config.block_columns = std::min(config.block_columns, kMostQueriesWithLogSums);
  }
  if (dropout && config.pass == Pass::fused) {
    config.block_columns = kWarpgroupRows;
    config.staging_columns = config.head_dim;
  }
  while (config.shared_bytes() > kernels::sm90::kMaxSharedBytes)
    --(config.head_stages > config.value_stages ? config.head_stages : config.value_stages);
  return variant_of<Backward>(config);
}

const BackwardTiles& backward_tiles(const AttentionShape& shape) {
  return *std::ranges::find_if(
      kBackwardTiles, [&](const BackwardTiles& tiles) { return holds(tiles.dkdv.config, shape); });
}

bool caps_or_biases(const AttentionProblem& problem) {
  return problem.softcap > 0 || problem.slopes.data != nullptr;
}

// With each size of cluster. In `band`, the resident rows have the role of queries.
void rank_backward(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem,
                   const BackwardTile& tile, const kernels::Band& band, std::string_view reason) {
  const Element element = element_of(problem.dtype);
  const bool modifies = modifies_scores(problem);  // other kernels divide by the scale
  if (problem.dropout)
    return ranking.add(backward(tile, element, 1, false, true), reason,
                       caps_or_biases(problem) ? kNoDropoutWithModifiers : "");
  if (tile.config.dim_parts > 1) return ranking.add(backward(tile, element, 1, modifies), reason);
  const bool pays =
      mean_width(band) >= tile.two_cta_from_width && band.queries >= kFewestRowsForPairs;
  const int cluster_size = ranking.settings.two_cta == TwoCta::on || pays ? 2 : 1;
  ranking.add(backward(tile, element, cluster_size, modifies), reason);
  ranking.add(backward(tile, element, 3 - cluster_size, modifies),
              "the second choice of cluster size");
}

// Empty if one fused kernel is best.
std::string_view why_two_kernels(const AttentionProblem& problem, const BackwardTiles& tiles) {
  if (!tiles.fused) return "dK and dV; these dims have no fused pass";
  if (problem.deterministic) return "dK and dV; a separate pass for dQ is deterministic";
  if (caps_or_biases(problem)) return "dK and dV; the fused pass has neither softcap nor ALiBi";
  if (!problem.dropout && !problem.has_bias() && modifies_scores(problem))
    return "dK and dV; the fused pass needs a scale of 2^-60 or more";
  if (problem.shape.keys > kMostFusedKeys)
    return "dK and dV; so many additions to the fused pass's dQ would lose its last bits";
  const int from_keys = problem.dropout ? kFusedDropoutKeys : tiles.fused_from_keys;
  if (mean_width(typical_band(problem)) < from_keys)
    return "dK and dV; at this length a separate pass for dQ is fastest";
  return {};
}

// Null if shared memory has no room for the bias.
const Backward* masked(BackwardConfig config, MaskedVariant variant) {
  config.element = variant.element;
  config.modifies_scores = variant.modifies_scores;
  config.dropout = variant.dropout;
  config.masked = true;
  config.bias = variant.bias;
  // Beside dK, dV and wider blocks, a consumer has no registers for a mask.
  if (config.rows_are_keys() || variant.modifies_scores || variant.dropout ||
      variant.bias == BiasForm::dense) {
    config.block_columns = kWarpgroupRows;
    config.head_stages = config.value_stages = 3;
  }
  if (variant.bias == BiasForm::dense) config.staging_columns = 64;
  if (config.shared_bytes() > kernels::sm90::kMaxSharedBytes)
    config.head_stages = config.value_stages = 2;
  return config.shared_bytes() > kernels::sm90::kMaxSharedBytes ? nullptr
                                                                : &variant_of<Backward>(config);
}

// Null above dim 128, where the kernel by role takes no mask.
const BackwardConfig* masked_dq(const AttentionShape& shape) {
  const auto* const found = std::ranges::find_if(
      kMaskedDqTiles, [&](const BackwardConfig& config) { return holds(config, shape); });
  return found != kMaskedDqTiles.end() ? found : nullptr;
}

const BackwardTiles& tiles_beside(const BackwardConfig& dq) {
  return backward_tiles({.head_dim = dq.head_dim, .value_dim = dq.value_dim});
}

}  // namespace

int fused_from_keys(const AttentionShape& shape) { return backward_tiles(shape).fused_from_keys; }

void rank_masked_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  const BackwardConfig* const dq = masked_dq(problem.shape);
  if (dq == nullptr) return;
  const BackwardTiles& tiles = tiles_beside(*dq);
  if (tiles.fused && !problem.dropout && why_two_kernels(problem, tiles).empty())
    rank_masked(ranking, problem, masked(tiles.fused->config, MaskedVariant::of(problem)),
                "all gradients in one pass, under a mask");
  rank_masked(ranking, problem, masked(tiles.dkdv.config, MaskedVariant::of(problem)),
              "dK and dV, under a mask or a bias");
}

void rank_masked_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  if (const BackwardConfig* const dq = masked_dq(problem.shape))
    rank_masked(ranking, problem, masked(*dq, MaskedVariant::of(problem)), "dQ");
}

void list_masked_backward(KernelList& list) {
  if (!list.allows({dispatch::kSm90})) return;
  MaskedVariant::for_each([&](MaskedVariant variant) {
    for (const BackwardConfig& dq : kMaskedDqTiles) {
      const BackwardTiles& tiles = tiles_beside(dq);
      list_masked(list, masked(dq, variant));
      list_masked(list, masked(tiles.dkdv.config, variant));
      if (tiles.fused && !variant.modifies_scores && !variant.dropout)
        list_masked(list, masked(tiles.fused->config, variant));
    }
  });
  list.add(kRoundSums);
}

void rank_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  const BackwardTiles& tiles = backward_tiles(problem.shape);
  const kernels::Band band = typical_band(problem).transposed();
  std::string_view reason = why_two_kernels(problem, tiles);
  if (tiles.fused && reason.empty()) {
    rank_backward(ranking, problem, *tiles.fused, band,
                  "all gradients in one pass, which is fastest at this length");
    reason = "two passes are slower at this length";
  }
  rank_backward(ranking, problem, tiles.dkdv, band, reason);
}

void rank_dq_from_ds(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  const int head_dim = head_dim_of(backward_tiles(problem.shape).dkdv.config);
  const BackwardConfig& config =
      *std::ranges::find(kDqFromDsTiles, head_dim, head_dim_of<BackwardConfig>);
  ranking.add(backward({config}, element_of(problem.dtype), 1, false),
              "dQ from stored dS, which spares two GEMMs");
}

void rank_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  rank_backward(ranking, problem, backward_tiles(problem.shape).dq, typical_band(problem), "dQ");
}

void list_backward(KernelList& list) {
  for (const BackwardConfig& config : kDqFromDsTiles) {
    for (const Element element : kHalves) list.add(backward({config}, element, 1, false));
  }
  for (const BackwardTiles& tiles : kBackwardTiles) {
    for (const Element element : kHalves) {
      for (const BackwardTile& tile : {tiles.dq, tiles.dkdv}) {
        list.add(backward(tile, element, 1, false), backward(tile, element, 1, true));
        if (tile.config.dim_parts > 1) continue;
        list.add(backward(tile, element, 2, false), backward(tile, element, 2, true),
                 backward(tile, element, 1, false, true));
      }
      if (const auto& fused = tiles.fused; fused && list.allows({dispatch::kSm90}))
        list.add(backward(*fused, element, 1, false), backward(*fused, element, 2, false),
                 backward(*fused, element, 1, false, true), kRoundSums);
    }
  }
}

}  // namespace truetile::gpu::sm90
