// Hopper's kernel for paged attention: its tiles and its launch.
#include <numeric>

#include "dispatch/config_source.hpp"
#include "ops/paged/plan.hpp"

namespace truetile::gpu::sm90 {
namespace {

using kernels::Element;
using kernels::KeyForm;
using kernels::sm90::PagedConfig;

struct PagedTile {
  PagedConfig wide_cache;
  PagedConfig fp8_cache;

  const PagedConfig& of(bool fp8) const { return fp8 ? fp8_cache : wide_cache; }
};

// An e4m3 cache needs shared memory to land in, and registers for the warpgroup that widens it.
// clang-format off
constexpr std::array<PagedTile, 6> kPagedTiles = {{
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
    {{{.head_dim = 256, .value_dim = 256, .block_keys =  64, .dim_parts = 2}},
     {{.head_dim = 256, .value_dim = 256, .block_keys =  32, .stages = 3, .dim_parts = 2}, 3}},
}};

// With e4m3 queries, K is multiplied as it is.
constexpr auto kTilesForE4m3Queries = std::to_array<PagedConfig>({
    {{.head_dim =  64, .value_dim =  64, .block_keys = 128, .stages = 3, .q_in_registers = true, .keys = KeyForm::e4m3}, 4},
    {{.head_dim = 128, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 136, .keys = KeyForm::e4m3}, 2},
    {{.head_dim = 256, .value_dim = 256, .block_keys =  64, .keys = KeyForm::e4m3}, 4},
});
// clang-format on

// A decode's last piece is loaded whole, so larger ones would waste bandwidth.
constexpr int kMostPieceRows = 64;

int piece_rows_of(const PagedProblem& problem, int block_keys) {
  const bool mappable = problem.table.pages > 0 && runtime::tma_can_address(problem.k) &&
                        runtime::tma_can_address(problem.v);
  // TMA clips at a page's end, so a request's only page need not be made of whole pieces. Blocks
  // start on a piece, so with fixed splits a table's width must have no say.
  const kernels::PageTable& table = problem.table;
  const bool one_page =
      table.most_keys <= table.page_size && (problem.num_splits == 0 || !problem.has_table);
  const int page_rows = one_page ? block_keys : table.page_size;
  return mappable ? std::gcd(std::gcd(block_keys, kMostPieceRows), page_rows) : 1;
}

void add_map(kernels::CacheSide& side, const TensorView& cache, int tile_columns, int piece_rows,
             const Launches& launches) {
  const int size = size_of(cache.dtype);
  const int panel_bytes = kernels::swizzle_bytes(tile_columns * size);
  // A row's panels are asked for far apart in time, and memory is faster with two at once.
  const int64_t offsets = reinterpret_cast<std::intptr_t>(side.data) | side.page_bytes |
                          side.slot_bytes | side.head_bytes | side.row_bytes;
  side.map = launches.tensor_map(cache, false, piece_rows, panel_bytes / size,
                                 {.in_pairs_of_lines = offsets % 256 == 0});
}

class Paged final : public PagedKernel {
 public:
  explicit Paged(const PagedConfig& config)
      : PagedKernel({dispatch::kSm90, config.forward.dim_parts > 1}), config(config) {}

  KernelSpec spec() const override {
    const auto& forward = config.forward;
    return {.name = text(
                "sm90_paged_attention_", short_name(forward.element), config.fp8() ? "_e4m3" : "",
                name_of(forward.keys), "_d", head_dim_of(forward), "_v", value_dim_of(forward),
                forward.alibi ? "_softcap_alibi" : "", forward.dim_parts > 1 ? "_2cta" : ""),
            .header = "paged/sm90_attention.cuh",
            .type = text("sm90::PagedAttention<sm90::PagedConfig", source_of(config), ">"),
            .params = "PagedParams",
            .threads = config.threads(),
            .shared_bytes = config.shared_bytes(),
            .cluster_size = forward.dim_parts};
  }

  PagedDivision divide(const PagedProblem& problem, int sms) const override {
    return divide_paged(problem, config.tile(), config.tile().rows, true, sms);
  }

  void launch(const PagedProblem& problem, const AttentionOutputs& outputs,
              const PagedDivision& division, Launches& launches) const override {
    const auto& tile = config.forward;
    const int piece_rows = piece_rows_of(problem, tile.block_keys);
    kernels::PagedParams params =
        paged_params(tile.keys == KeyForm::e4m3 ? problem : with_wide_queries(problem, launches),
                     outputs, division, piece_rows, tile.alibi, launches);
    if (piece_rows >= kernels::kFewestTmaRows) {
      add_map(params.k, problem.k, tile.head_dim, piece_rows, launches);
      add_map(params.v, problem.v, tile.value_dim, piece_rows, launches);
    }
    launch_and_merge(*this, params, division, launches);
  }

  std::string check(Launches& launches, const Kernel* /*beside*/) const override {
    const auto& tile = config.forward;
    return check_as({dtype_of(tile.element), config.fp8(), head_dim_of(tile), value_dim_of(tile),
                     tile.alibi, config.takes_mask(), tile.keys == KeyForm::e4m3},
                    launches);
  }

  const PagedConfig config;
};

const Paged& paged(PagedConfig config, Element element, bool modifies_scores) {
  config.forward.element = element;
  config.forward.alibi = modifies_scores;
  if (modifies_scores && config.forward.dim_parts > 1)
    config.forward.block_keys = 32;  // or it spills
  if (modifies_scores && config.forward.value_dim == 256 && config.fp8())
    config.forward.block_keys = 32;
  config.forward.q_in_registers &= !modifies_scores;
  return variant_of<Paged>(config);
}

void list_variants(KernelList& list, const PagedConfig& config) {
  for (const Element element : kHalves)
    list.add(paged(config, element, false), paged(config, element, true));
}

}  // namespace

void rank_paged(Ranking<PagedKernel>& ranking, const PagedProblem& problem) {
  const AttentionProblem& attention = problem.attention;
  const bool modifies = modifies_scores(problem);
  const bool fp8 = problem.k.dtype == DType::float8_e4m3fn;
  std::string_view reason = "the smallest tile that holds these dims";
  const auto add = [&](const PagedConfig& config) {
    if (!holds(config.forward, attention.shape)) return;
    const Paged& kernel = paged(config, element_of(attention.dtype), modifies);
    ranking.add(
        kernel, reason,
        problem.mask.data != nullptr && !kernel.config.takes_mask() ? "it takes no mask" : "");
    reason = "a tile for larger dims, or for wider queries";
  };
  if (attention.e4m3) std::ranges::for_each(kTilesForE4m3Queries, add);
  for (const PagedTile& tile : kPagedTiles) add(tile.of(fp8));
}

void list_paged(KernelList& list, bool fp8) {
  for (const PagedTile& tile : kPagedTiles) list_variants(list, tile.of(fp8));
}

void list_paged_for_e4m3_queries(KernelList& list) {
  for (const PagedConfig& config : kTilesForE4m3Queries) list_variants(list, config);
}

}  // namespace truetile::gpu::sm90
