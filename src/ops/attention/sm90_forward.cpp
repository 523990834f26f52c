// Hopper's forward kernels: their tuned tiles, which of them suits a problem, and their launches.
#include <algorithm>
#include <tuple>

#include "dispatch/config_source.hpp"
#include "ops/attention/sm90.hpp"

namespace truetile::gpu::sm90 {
namespace {

using kernels::KeyForm;
using kernels::sm90::ForwardConfig;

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

// For a mask or a bias: 128 rows, and blocks that divide 128.
// clang-format off
constexpr auto kMaskedForwardTiles = std::to_array<ForwardConfig>({
    {.head_dim =  64, .value_dim =  64, .block_keys = 128, .q_in_registers = true, .staging_columns = 64},
    {.head_dim = 128, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 128},
    {.head_dim = 192, .value_dim = 128, .block_keys = 128, .staging_columns = 64},
    {.head_dim = 256, .value_dim = 256, .block_keys =  64, .staging_columns = 128},
});

// For e4m3, `all` stands for softcap. Three consumers hide softmax better than two, but waste more
// on short rows.
constexpr auto kE4m3Tiles = std::to_array<ForwardTile>({
    {{.head_dim =  64, .value_dim =  64, .block_keys = 128, .stages = 3, .q_in_registers = true, .staging_columns = 64, .keys = KeyForm::e4m3}, Variants::plain},
    {{.head_dim =  64, .value_dim =  64, .warpgroups = 3, .block_keys = 128, .staging_columns = 64, .keys = KeyForm::e4m3}, Variants::all},
    {{.head_dim = 128, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 128, .keys = KeyForm::e4m3}, Variants::all},
    {{.head_dim = 128, .value_dim = 128, .warpgroups = 3, .block_keys = 64, .stages = 3, .q_in_registers = true, .staging_columns = 128, .keys = KeyForm::e4m3}, Variants::plain},
    {{.head_dim = 192, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 128, .keys = KeyForm::e4m3}, Variants::all},
    {{.head_dim = 256, .value_dim = 256, .block_keys =  96, .staging_columns = 128, .keys = KeyForm::e4m3}, Variants::all, 0, kMedium},
});

// None is needed up to dim 96, where softmax is the bottleneck.
constexpr auto kInt8Tiles = std::to_array<ForwardTile>({
    {{.head_dim = 128, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 128, .keys = KeyForm::int8}, Variants::plain},
    {{.head_dim = 256, .value_dim = 256, .block_keys =  80, .staging_columns = 128, .keys = KeyForm::int8}, Variants::plain},
});
// clang-format on

kernels::ToInt8Config to_int8_of(const ForwardConfig& config) {
  return {config.element, config.head_dim, config.block_keys};
}

// Those that the first wave of tiles reads.
int64_t first_kv_heads(const AttentionProblem& problem, const ForwardConfig& config, int sms) {
  const AttentionShape& shape = problem.shape;
  if (problem.packed) return kAllHeads;
  return ceil_div<int64_t>(
      sms, ceil_div<int64_t>(shape.queries, config.cta_queries()) * (shape.heads / shape.kv_heads));
}

class Forward final : public ForwardKernel {
 public:
  explicit Forward(const ForwardConfig& config)
      : ForwardKernel(
            {dispatch::kSm90, cluster_ctas(config) == 2},
            {config.element, head_dim_of(config), value_dim_of(config), config.dropout,
             config.softcap, config.alibi && !config.masked, config.masked && config.alibi, false,
             config.masked, config.bias == BiasForm::dense, config.bias == BiasForm::relative,
             config.keys}),
        config(config) {}

  KernelSpec spec() const override {
    return {.name = text(
                "sm90_attention_forward_", short_name(config.element), name_of(config.keys), "_d",
                head_dim_of(config), "_v", value_dim_of(config), "_", config.cta_queries(), "x",
                config.block_keys, config.masked ? "_masked" : "", name_of(config.bias),
                config.softcap ? "_softcap" : "", config.alibi ? "_alibi" : "",
                config.dropout ? "_dropout" : "", cluster_ctas(config) == 2 ? "_2cta" : ""),
            .header = "attention/sm90_forward.cuh",
            .type = text("sm90::AttentionForward<sm90::ForwardConfig", source_of(config), ">"),
            .params = "sm90::ForwardParams",
            .threads = config.threads(),
            .shared_bytes = config.shared_bytes(),
            .cluster_size = cluster_ctas(config)};
  }

  void launch(const AttentionProblem& problem, const AttentionInputs& given,
              const AttentionOutputs& outputs, Launches& launches) const override {
    const AttentionMaps maps = {problem, launches};
    kernels::sm90::ForwardParams params = {};
    AttentionInputs inputs = {given.q, given.k, given.v};
    if (config.keys == KeyForm::e4m3)
      params.widening =
          widen(inputs.v, problem.dtype, launches, first_kv_heads(problem, config, launches.sms()));
    if (config.keys == KeyForm::int8)
      params.int8 = round_to_int8(to_int8_of(config), inputs, launches);
    params.scales = problem.scales;
    const int key_bytes = bytes_of(config.key_element());
    const int key_box = kernels::swizzle_bytes(config.head_dim * key_bytes) / key_bytes;
    params.q = maps.input(inputs.q, kWarpgroupRows, key_box);
    if (problem.shape.keys > 0) {
      const int rows = config.block_keys / config.cluster_size;
      params.k = maps.input(inputs.k, rows, key_box);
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

// The tiles of the smallest dims that hold the problem's, and at which some tile has `wanted`.
std::span<const ForwardTile> tiles_for(std::span<const ForwardTile> table,
                                       const AttentionShape& shape, Variants wanted) {
  const auto found = std::ranges::find_if(table, [&](const ForwardTile& tile) {
    return holds(tile.config, shape) && tile.variants >= wanted;
  });
  if (found == table.end()) return {};
  const auto dims = [](const ForwardTile& tile) {
    return std::pair(head_dim_of(tile.config), value_dim_of(tile.config));
  };
  return std::ranges::equal_range(table, dims(*found), {}, dims);
}

// Fitted on an H100, in the time that two consumers take for one key.
double forward_time(const ForwardConfig& config, const kernels::Band& band, int64_t heads,
                    int sms) {
  // From two on. At dim 128 the tensor cores have less time to spare for a third.
  const std::array by_consumers = {1.0, config.value_dim < 128 ? 1.27 : 1.4, 1.84};
  constexpr int64_t kKeysToStart = 150;
  const int64_t tiles = heads * ceil_div(band.queries, config.cta_queries());
  const int64_t keys = round_up<int64_t>(mean_width(band), config.block_keys) + kKeysToStart;
  return static_cast<double>(ceil_div<int64_t>(tiles, sms)) * static_cast<double>(keys) *
         by_consumers[config.warpgroups - 2];
}

// Null if shared memory has no room for the bias.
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

// Whether one tile must serve every length.
bool is_blind(const Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  return ranking.settings.batch_invariant && problem.packed;
}

const ForwardTile& fastest(std::span<const ForwardTile> tiles, Variants wanted,
                           const Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  const kernels::Band band = typical_band(problem);
  const int64_t width = is_blind(ranking, problem) ? 0 : mean_width(band);
  const int64_t batch = problem.packed ? problem.packed->count : problem.shape.batch;
  // Even as a common factor, the batch would decide a tie by how its product is rounded.
  const int64_t sequences = ranking.settings.batch_invariant ? 1 : batch;
  const int sms = ranking.settings.batch_invariant ? 1 : ranking.target.sms;
  return *std::ranges::min_element(tiles, {}, [&](const ForwardTile& tile) {
    return std::tuple(
        tile.variants < wanted || tile.best_from_keys > width || tile.best_up_to_keys < width,
        -tile.best_from_keys,
        forward_time(tile.config, band, sequences * problem.shape.heads, sms));
  });
}

// The rows that read the average key.
double rows_per_key(const AttentionProblem& problem) {
  const kernels::Band band = typical_band(problem);
  const int64_t group = problem.shape.heads / problem.shape.kv_heads;
  return static_cast<double>(visible_pairs(band)) / std::max(band.keys, 1) *
         static_cast<double>(group);
}

std::string_view why_not_e4m3(const AttentionProblem& problem, const ForwardConfig& config,
                              bool blind) {
  constexpr double kLeastReuse = 128;
  AttentionProblem uncapped = problem;
  uncapped.softcap = 0;
  if (modifies_scores(uncapped)) return "it takes no ALiBi, and no scales under 2^-60";
  const int64_t rows =
      typical_band(problem).queries * (problem.shape.heads / problem.shape.kv_heads);
  const bool pays = rows >= int64_t{4} * config.value_dim && rows_per_key(problem) >= kLeastReuse;
  return pays || blind ? "" : "too few rows read a key to pay for a wider copy of V";
}

std::string_view why_not_int8(const AttentionProblem& problem, const ForwardConfig& config) {
  constexpr double kLeastReuse = 1700;  // the scores whose saving pays for rounding one row
  const kernels::Band& band = problem.band;
  if (problem.packed || problem.dropout || visible_pairs(band) != int64_t{band.queries} * band.keys)
    return "it takes only a dense batch in which every query sees every key, without dropout";
  if (modifies_scores(problem) || problem.scale < 0x1p-20F || problem.scale > 0x1p20F)
    return "it takes no softcap or ALiBi, and a scale from 2^-20 to 2^20";
  if (4 * problem.shape.head_dim <= 3 * config.head_dim) return "at these dims 16 bits are as fast";
  const bool pays =
      band.keys > 0 && kLeastReuse / band.keys + kLeastReuse / rows_per_key(problem) <= 1;
  return pays ? "" : "at this length, rounding q and k costs more than it gains";
}

}  // namespace

void rank_masked_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  const auto* const config = std::ranges::find_if(
      kMaskedForwardTiles, [&](const ForwardConfig& each) { return holds(each, problem.shape); });
  if (config != kMaskedForwardTiles.end())
    rank_masked(ranking, problem, masked(*config, MaskedVariant::of(problem)),
                "the tile that takes masks and biases");
}

void rank_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  const bool softcap = problem.softcap > 0;
  // Only the ALiBi kernels scale before taking the maximum, as a scale of 0 or less needs.
  const bool alibi = problem.slopes.data != nullptr ||
                     (!softcap && problem.scale < std::numeric_limits<float>::min());
  const Element element = element_of(problem.dtype);
  const bool forced = ranking.settings.two_cta == TwoCta::on;
  const bool blind = is_blind(ranking, problem);
  const Variants wanted = softcap || alibi || problem.dropout || blind ? Variants::all
                          : forced                                     ? Variants::with_clusters
                                                                       : Variants::plain;
  const auto tiles = tiles_for(kForwardTiles, problem.shape, wanted);
  const kernels::Band band = typical_band(problem);
  const int64_t width = blind ? 0 : mean_width(band);
  const ForwardTile& best = fastest(tiles, wanted, ranking, problem);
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

void list_masked_forward(KernelList& list) {
  if (!list.allows({dispatch::kSm90})) return;
  MaskedVariant::for_each([&](MaskedVariant variant) {
    for (const ForwardConfig& config : kMaskedForwardTiles)
      list_masked(list, masked(config, variant));
  });
  list.add(kStageBias);
}

void rank_8_bit_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  if (!problem.e4m3 && !problem.fast) return;
  const bool softcap = problem.e4m3 && problem.softcap > 0;
  const bool blind = problem.e4m3 && is_blind(ranking, problem);
  const Variants wanted = softcap || blind ? Variants::all : Variants::plain;
  const auto tiles = problem.e4m3 ? tiles_for(kE4m3Tiles, problem.shape, wanted)
                                  : tiles_for(kInt8Tiles, problem.shape, wanted);
  if (tiles.empty()) return;
  const ForwardTile& best = fastest(tiles, wanted, ranking, problem);
  const auto add = [&](int cluster_size) {
    ranking.add(forward(best, element_of(problem.dtype), cluster_size, softcap, false),
                "it takes Q K^T in 8 bits",
                problem.e4m3 ? why_not_e4m3(problem, best.config, blind)
                             : why_not_int8(problem, best.config));
  };
  const kernels::Band band = typical_band(problem);
  const bool pays =
      mean_width(band) >= best.two_cta_from_keys && band.queries >= kFewestRowsForPairs;
  if (best.two_cta_from_keys != kNever && !softcap &&
      (pays || ranking.settings.two_cta == TwoCta::on))
    add(2);
  add(1);
}

void list_8_bit_forward(KernelList& list) {
  if (!list.allows({dispatch::kSm90})) return;
  for (const Element element : kHalves) {
    for (const ForwardTile& tile : kE4m3Tiles) {
      list.add(forward(tile, element, 1, false, false));
      if (tile.two_cta_from_keys != kNever) list.add(forward(tile, element, 2, false, false));
      if (tile.variants == Variants::all) list.add(forward(tile, element, 1, true, false));
    }
    for (const ForwardTile& tile : kInt8Tiles) {
      const Forward& kernel = forward(tile, element, 1, false, false);
      list.add(kernel);
      list_to_int8(list, to_int8_of(kernel.config));
    }
  }
}

}  // namespace truetile::gpu::sm90
