// Hopper's attention kernels: their tuned tiles, which of them suits a problem, and their launches.
#include <algorithm>
#include <limits>
#include <tuple>

#include "dispatch/config_source.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu::sm90 {
namespace {

using kernels::BiasForm;
using kernels::Element;
using kernels::kWarpgroupRows;
using kernels::panel_columns;
using kernels::sm90::BackwardConfig;
using kernels::sm90::cluster_ctas;
using kernels::sm90::ForwardConfig;
using kernels::sm90::Pass;
using kernels::sm90::store_columns;

constexpr int kMedium = 1536;
constexpr int kLong = 6144;
constexpr int kNever = std::numeric_limits<int>::max();

// With fewer, the idle half of a head's last pair costs more than multicast gains.
constexpr int kFewestRowsForPairs = 2048;

// Which kernels a tile has. Each takes time to compile, so few tiles have all.
enum class Variants : std::uint8_t { plain, with_clusters, all };

// A tuned shape of the forward kernel. The thresholds are in keys seen by the average query.
struct ForwardTile {
  ForwardConfig config;
  Variants variants;
  int best_from_keys = 0;
  int two_cta_from_keys = kNever;
  int best_up_to_keys = kNever;
};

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

// Measured on an H100. Wide key blocks amortise softmax's fixed costs, but waste more at the edges
// of the mask. Multicast saves power, which buys clock speed once tiles are long enough to hide the
// coupling of the two CTAs.
// clang-format off
constexpr auto kForwardTiles = std::to_array<ForwardTile>({
    {{.head_dim =  32, .value_dim =  32, .block_keys = 128, .q_in_registers = true, .staging_columns = 32}, Variants::plain},
    {{.head_dim =  32, .value_dim =  32, .warpgroups = 3, .block_keys = 128, .staging_columns = 32}, Variants::plain},
    {{.head_dim =  64, .value_dim =  64, .block_keys = 128, .q_in_registers = true, .staging_columns = 64}, Variants::plain},
    {{.head_dim =  64, .value_dim =  64, .block_keys =  96, .q_in_registers = true, .staging_columns = 64}, Variants::plain, 0, kNever, 96},
    {{.head_dim =  64, .value_dim =  64, .warpgroups = 3, .block_keys = 128, .staging_columns = 64}, Variants::all},
    {{.head_dim =  64, .value_dim =  64, .warpgroups = 4, .block_keys = 64, .stages = 4, .staging_columns = 64}, Variants::plain},
    {{.head_dim =  80, .value_dim =  80, .block_keys = 128, .q_in_registers = true, .staging_columns = 128}, Variants::plain},
    {{.head_dim =  80, .value_dim =  80, .warpgroups = 3, .block_keys = 112, .staging_columns = 128}, Variants::plain},
    {{.head_dim =  96, .value_dim =  96, .block_keys = 128, .q_in_registers = true, .staging_columns = 96}, Variants::all},
    {{.head_dim =  96, .value_dim =  96, .warpgroups = 3, .block_keys = 112, .staging_columns = 96}, Variants::with_clusters},
    {{.head_dim = 128, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 128}, Variants::all, 0, kLong},
    {{.head_dim = 128, .value_dim = 128, .block_keys = 176, .staging_columns = 64}, Variants::with_clusters, kLong, kLong},
    {{.head_dim = 192, .value_dim = 128, .block_keys = 128, .staging_columns = 64}, Variants::all, 0, kLong},
    {{.head_dim = 192, .value_dim = 192, .block_keys =  96, .staging_columns = 128}, Variants::all, 0, kLong},
    {{.head_dim = 192, .value_dim = 192, .block_keys = 112, .staging_columns = 32}, Variants::with_clusters, kMedium, kLong},
    {{.head_dim = 256, .value_dim = 256, .block_keys =  64, .staging_columns = 128}, Variants::all, 0, kMedium},
    {{.head_dim = 256, .value_dim = 256, .block_keys =  80}, Variants::with_clusters, kMedium, kMedium},
    {{.head_dim = 256, .value_dim = 256, .block_keys =  64, .q_in_registers = true, .dim_parts = 2}, Variants::all},
});
// clang-format on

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
constexpr auto kMaskedForwardTiles = std::to_array<ForwardConfig>({
    {.head_dim =  64, .value_dim =  64, .block_keys = 128, .q_in_registers = true, .staging_columns = 64},
    {.head_dim = 128, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 128},
    {.head_dim = 192, .value_dim = 128, .block_keys = 128, .staging_columns = 64},
    {.head_dim = 256, .value_dim = 256, .block_keys =  64, .staging_columns = 128},
});
constexpr auto kMaskedDqTiles = std::to_array<BackwardConfig>({
    {.head_dim =  64, .value_dim =  64, .block_columns = 128, .staging_columns = 64},
    {.head_dim = 128, .value_dim = 128, .block_columns = 128, .staging_columns = 64},
});
// clang-format on

constexpr std::string_view kNoDropoutWithModifiers =
    "with dropout it takes no softcap, no ALiBi, and forward only a positive scale";

kernels::sm90::Output output_of(const AttentionMaps& maps, const TensorView& tensor, int dim,
                                int staging_columns) {
  return {maps.input(tensor, kernels::kWarpRows, store_columns(dim, staging_columns)),
          rows_of(maps.problem, tensor)};
}

class Forward final : public ForwardKernel {
 public:
  explicit Forward(const ForwardConfig& config)
      : ForwardKernel(
            {dispatch::kSm90, cluster_ctas(config) == 2},
            {config.element, head_dim_of(config), value_dim_of(config), config.dropout,
             config.softcap, config.alibi && !config.masked, config.masked && config.alibi, false,
             config.masked, config.bias == BiasForm::dense, config.bias == BiasForm::relative}),
        config(config) {}

  KernelSpec spec() const override {
    return {
        .name = text("sm90_attention_forward_", short_name(config.element), "_d",
                     head_dim_of(config), "_v", value_dim_of(config), "_", config.cta_queries(),
                     "x", config.block_keys, config.masked ? "_masked" : "", name_of(config.bias),
                     config.softcap ? "_softcap" : "", config.alibi ? "_alibi" : "",
                     config.dropout ? "_dropout" : "", cluster_ctas(config) == 2 ? "_2cta" : ""),
        .header = "attention/sm90_forward.cuh",
        .type = text("sm90::AttentionForward<sm90::ForwardConfig", source_of(config), ">"),
        .params = "sm90::ForwardParams",
        .threads = config.threads(),
        .shared_bytes = config.shared_bytes(),
        .cluster_size = cluster_ctas(config)};
  }

  void launch(const AttentionProblem& problem, const AttentionInputs& inputs,
              const AttentionOutputs& outputs, Launches& launches) const override {
    const AttentionMaps maps = {problem, launches};
    kernels::sm90::ForwardParams params = {};
    params.q = maps.input(inputs.q, kWarpgroupRows, panel_columns(config.head_dim));
    if (problem.shape.keys > 0) {
      const int rows = config.block_keys / config.cluster_size;
      params.k = maps.input(inputs.k, rows, panel_columns(config.head_dim));
      params.v = maps.input(inputs.v, rows, panel_columns(config.value_dim));
    } else {
      params.k = params.v = params.q;  // an empty tensor has no map, and nothing will be loaded
    }
    if (outputs.out.dtype != DType::float32)
      params.out = output_of(maps, outputs.out, config.value_dim, config.staging_columns);
    const TileShape tile = {false, config.cluster_queries(), cluster_ctas(config)};
    if (config.bias != BiasForm::none)
      params.bias = bias_source(problem, config.cta_queries(), launches);
    launch_with(params, config.alibi, tile, problem, outputs, launches);
  }

  const ForwardConfig config;
};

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

const Forward& forward(const ForwardTile& tile, Element element, int cluster_size, bool softcap,
                       bool alibi) {
  ForwardConfig config = tile.config;
  config.element = element;
  config.cluster_size = cluster_size;
  config.softcap = softcap;
  config.alibi = alibi;
  if (config.dim_parts > 1 && (softcap || alibi)) config.q_in_registers = false;
  return variant_of<Forward>(config);
}

const Forward& forward_with_dropout(const ForwardTile& tile, Element element) {
  ForwardConfig config = tile.config;
  config.element = element;
  config.dropout = true;
  config.warpgroups = 2;  // the generator needs the registers
  config.q_in_registers = false;
  return variant_of<Forward>(config);
}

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

// The tiles of the smallest dims that hold the problem's, and at which some tile has `wanted`.
std::span<const ForwardTile> forward_tiles(const AttentionShape& shape, Variants wanted) {
  const ForwardTile& found = *std::ranges::find_if(kForwardTiles, [&](const ForwardTile& tile) {
    return holds(tile.config, shape) && tile.variants >= wanted;
  });
  const auto dims = [](const ForwardTile& tile) {
    return std::pair(head_dim_of(tile.config), value_dim_of(tile.config));
  };
  return std::ranges::equal_range(kForwardTiles, dims(found), {}, dims);
}

// Fitted on an H100, in the time that two consumers take for one key.
double forward_time(const ForwardConfig& config, const kernels::Band& band, int64_t heads,
                    int sms) {
  constexpr std::array kByConsumers = {1.0, 1.27, 1.84};  // from two on
  constexpr int64_t kKeysToStart = 150;
  const int64_t tiles = heads * ceil_div(band.queries, config.cta_queries());
  const int64_t keys = round_up<int64_t>(mean_width(band), config.block_keys) + kKeysToStart;
  return static_cast<double>(ceil_div<int64_t>(tiles, sms)) * static_cast<double>(keys) *
         kByConsumers[config.warpgroups - 2];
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

// A masked kernel either modifies scores, or may have dropout and one bias.
struct MaskedVariant {
  Element element;
  bool modifies_scores = false;
  bool dropout = false;
  BiasForm bias = BiasForm::none;

  static MaskedVariant of(const AttentionProblem& problem) {
    const bool dropout = problem.dropout.has_value();
    return {element_of(problem.dtype),
            gpu::modifies_scores(problem) && !problem.has_bias() && !dropout, dropout,
            bias_form(problem).value_or(BiasForm::none)};
  }
};

// Each of these two is null if shared memory has no room for the bias.
const Forward* masked(ForwardConfig config, MaskedVariant variant) {
  config.element = variant.element;
  config.alibi = variant.modifies_scores;
  config.dropout = variant.dropout;
  config.masked = true;
  config.bias = variant.bias;
  if (variant.dropout || variant.modifies_scores) config.q_in_registers = false;
  if (config.shared_bytes() > kernels::sm90::kMaxSharedBytes) config.block_keys = kWarpgroupRows;
  return config.shared_bytes() > kernels::sm90::kMaxSharedBytes ? nullptr
                                                                : &variant_of<Forward>(config);
}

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

void rank_masked(auto& ranking, const AttentionProblem& problem, const auto& config,
                 std::string_view reason) {
  const auto* const kernel = masked(config, MaskedVariant::of(problem));
  if (kernel == nullptr) return;
  std::string_view misfit;
  if (!bias_form(problem)) {
    misfit =
        "it takes one bias that varies with the key, without softcap or ALiBi, and with a scale "
        "from 2^-20 to 2^20";
  } else if (problem.dropout && !problem.has_bias() && modifies_scores(problem)) {
    misfit = "with dropout it takes no softcap or ALiBi, and no scale under 2^-60";
  }
  ranking.add(*kernel, reason, misfit);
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

void rank_masked_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  const auto* const config = std::ranges::find_if(
      kMaskedForwardTiles, [&](const ForwardConfig& each) { return holds(each, problem.shape); });
  if (config != kMaskedForwardTiles.end())
    rank_masked(ranking, problem, *config, "the tile that takes masks and biases");
}

void rank_masked_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  const BackwardConfig* const dq = masked_dq(problem.shape);
  if (dq == nullptr) return;
  const BackwardTiles& tiles = tiles_beside(*dq);
  if (tiles.fused && !problem.dropout && why_two_kernels(problem, tiles).empty())
    rank_masked(ranking, problem, tiles.fused->config, "all gradients in one pass, under a mask");
  rank_masked(ranking, problem, tiles.dkdv.config, "dK and dV, under a mask or a bias");
}

void rank_masked_dq(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  if (const BackwardConfig* const dq = masked_dq(problem.shape))
    rank_masked(ranking, problem, *dq, "dQ");
}

void list_masked(KernelList& list) {
  if (!list.allows({dispatch::kSm90})) return;
  const auto add = [&](MaskedVariant variant) {
    const auto add_tile = [&](const auto& config) {
      if (const auto* const kernel = masked(config, variant)) list.add(*kernel);
    };
    std::ranges::for_each(kMaskedForwardTiles, add_tile);
    for (const BackwardConfig& dq : kMaskedDqTiles) {
      const BackwardTiles& tiles = tiles_beside(dq);
      add_tile(dq);
      add_tile(tiles.dkdv.config);
      if (tiles.fused && !variant.modifies_scores && !variant.dropout)
        add_tile(tiles.fused->config);
    }
  };
  for (const Element element : kHalves) {
    add({element, true});
    for (const BiasForm bias : {BiasForm::none, BiasForm::dense, BiasForm::relative}) {
      for (const bool dropout : {false, true}) add({element, false, dropout, bias});
    }
  }
  list.add(kRoundSums, kStageBias);
}

void rank_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  const bool softcap = problem.softcap > 0;
  // Only the ALiBi kernels scale before taking the maximum, as a scale of 0 or less needs.
  const bool alibi = problem.slopes.data != nullptr ||
                     (!softcap && problem.scale < std::numeric_limits<float>::min());
  const Element element = element_of(problem.dtype);
  const bool forced = ranking.settings.two_cta == TwoCta::on;
  // One tile must then serve every length.
  const bool blind = ranking.settings.batch_invariant && problem.packed;
  const Variants wanted = softcap || alibi || problem.dropout || blind ? Variants::all
                          : forced                                     ? Variants::with_clusters
                                                                       : Variants::plain;
  const auto tiles = forward_tiles(problem.shape, wanted);
  const kernels::Band band = typical_band(problem);
  const int64_t width = blind ? 0 : mean_width(band);
  const int64_t sequences = problem.packed ? problem.packed->count : problem.shape.batch;
  const int sms = ranking.settings.batch_invariant ? 1 : ranking.target.sms;
  const ForwardTile& best = *std::ranges::min_element(tiles, {}, [&](const ForwardTile& tile) {
    return std::tuple(
        tile.variants < wanted || tile.best_from_keys > width || tile.best_up_to_keys < width,
        -tile.best_from_keys,
        forward_time(tile.config, band, sequences * problem.shape.heads, sms));
  });
  if (problem.dropout) {
    return ranking.add(forward_with_dropout(best, element), "the tile that has dropout",
                       softcap || alibi ? kNoDropoutWithModifiers : "");
  }
  if (best.config.dim_parts > 1)
    return ranking.add(forward(best, element, 1, softcap, alibi), "two CTAs divide the columns");
  const auto add = [&](const ForwardTile& tile, int cluster_size, std::string_view reason) {
    if (tile.variants >= wanted && (cluster_size == 1 || tile.variants >= Variants::with_clusters))
      ranking.add(forward(tile, element, cluster_size, softcap, alibi), reason);
  };

  const bool pays = width >= best.two_cta_from_keys && band.queries >= kFewestRowsForPairs;
  std::string_view reason =
      pays ? "the fastest tile, and sharing K and V pays at this length"
           : "the fastest tile, and sharing K and V does not pay at this length";
  if (forced) reason = "two_cta is set to 'on'";
  const int cluster_size = pays || forced ? 2 : 1;
  add(best, cluster_size, reason);
  add(best, 3 - cluster_size, "the fastest tile, with the second choice of cluster size");
  for (const ForwardTile& tile : tiles) {
    if (&tile == &best) continue;
    for (const int size : {1, 2}) add(tile, size, "a tile that is tuned for other lengths");
  }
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

void list_forward(KernelList& list) {
  for (const ForwardTile& tile : kForwardTiles) {
    const bool whole = tile.config.dim_parts == 1;
    for (const Element element : kHalves) {
      for (int cluster_size = 1;
           cluster_size <= (tile.variants == Variants::plain || !whole ? 1 : 2); ++cluster_size) {
        for (int modifiers = 0; modifiers < (tile.variants == Variants::all ? 4 : 1); ++modifiers)
          list.add(
              forward(tile, element, cluster_size, (modifiers & 1) != 0, (modifiers & 2) != 0));
      }
      if (tile.variants == Variants::all && whole) list.add(forward_with_dropout(tile, element));
    }
  }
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
