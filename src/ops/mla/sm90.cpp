// Hopper's kernel for MLA decode: which variant suits a problem, and its launch.
#include "dispatch/config_source.hpp"
#include "ops/mla/plan.hpp"

namespace truetile::gpu::sm90 {
namespace {

using kernels::Element;
using kernels::sm90::MlaConfig;

// Measured on an H100. With more loads in flight than memory needs, some SMs take more
// than their part of it, and the others finish late.
constexpr int kStagesForFewRows = 4;
constexpr int kStagesForManyRows = 5;

// A row's panels stand in for heads, so that a box is eight whole rows of a stage.
kernels::TensorMap map_of_rows(const TensorView& cache, const Launches& launches) {
  constexpr int kColumns = kernels::panel_columns(kernels::kMlaKeyColumns);
  constexpr int kPanels = kernels::kMlaKeyColumns / kColumns;
  TensorView panels = cache;
  panels.shape[2] = kPanels;
  panels.shape[3] = panels.strides[2] = kColumns;
  return launches.tensor_map(
      panels, false, kernels::kFewestTmaRows, kColumns,
      {.box_heads = kPanels, .in_pairs_of_lines = cache.strides[1] == cache.shape[3]});
}

class Mla final : public MlaKernel {
 public:
  explicit Mla(const MlaConfig& config)
      : MlaKernel({dispatch::kSm90, config.cluster_size == 2},
                  {dtype_of(config.element), config.fp8, config.cluster_size == 1,
                   std::vector(config.sparse ? 1 : 0, config.key_columns)},
                  config.tile(), 1),
        config(config) {}

  KernelSpec spec() const override {
    const char* const rows = config.stages == kStagesForManyRows ? "_many" : "_few";
    return {.name = config.sparse ? text("sm90_sparse_attention_", short_name(config.element),
                                         config.fp8 ? "_e4m3" : "", "_d", config.key_columns)
                                  : text("sm90_mla_decode_", short_name(config.element),
                                         config.fp8 ? "_e4m3" : rows,
                                         config.cluster_size == 2 ? "_2cta" : ""),
            .header = "mla/sm90_decode.cuh",
            .type = text("sm90::MlaDecode<sm90::MlaConfig", source_of(config), ">"),
            .params = "MlaParams",
            .threads = MlaConfig::threads(),
            .shared_bytes = MlaConfig::shared_bytes(),
            .cluster_size = config.cluster_size};
  }

  void launch(const MlaProblem& problem, const AttentionOutputs& outputs,
              Launches& launches) const override {
    const bool by_tma = !config.sparse && loads_by_tma(problem);
    const auto map = by_tma ? map_of_rows(problem.k, launches) : kernels::TensorMap{};
    launch_with(map, by_tma ? kernels::kFewestTmaRows : 1, problem, outputs, launches);
  }

  const MlaConfig config;
};

const Mla& mla(const MlaConfig& config) { return variant_of<Mla>(config); }

const Mla& sparse(Element element, bool fp8, int columns) {
  return mla({element, fp8, fp8 ? kStagesForFewRows : kStagesForManyRows, 1, true, columns});
}

}  // namespace

void rank_mla(Ranking<MlaKernel>& ranking, const MlaProblem& problem) {
  const int64_t rows = problem.attention.shape.queries * problem.attention.shape.heads;
  const int64_t tiles = ceil_div<int64_t>(rows, kernels::kWarpgroupRows);
  const bool fp8 = problem.has_fp8_cache();
  const auto add = [&](int stages, int cluster_size, std::string_view reason) {
    ranking.add(mla({element_of(problem.attention.dtype), fp8, stages, cluster_size}), reason);
  };
  if (problem.sparse) {
    ranking.add(sparse(element_of(problem.attention.dtype), fp8,
                       static_cast<int>(problem.attention.shape.head_dim)),
                "the kernel for this cache");
  } else if (fp8) {
    add(kStagesForFewRows, 1, "the kernel for an e4m3 cache");
  } else if (tiles <= 1) {
    add(kStagesForFewRows, 1, "memory bounds so few rows");
    add(kStagesForManyRows, 1, "the schedule for more rows");
  } else {
    const bool can_pair = loads_by_tma(problem);
    const bool forced = ranking.settings.two_cta == TwoCta::on;
    const bool pairs = can_pair && (forced || tiles % 2 == 0);
    if (pairs)
      add(kStagesForManyRows, 2,
          forced ? "two_cta is set to 'on'" : "pairs of tiles share their keys");
    add(kStagesForManyRows, 1, "arithmetic bounds so many rows");
    if (can_pair && !pairs) add(kStagesForManyRows, 2, "half of a pair would idle");
    add(kStagesForFewRows, 1, "the schedule for fewer rows");
  }
}

void list_mla(KernelList& list) {
  for (const Element element : kHalves) {
    list.add(mla({element, false, kStagesForFewRows}), mla({element, true, kStagesForFewRows}),
             mla({element, false, kStagesForManyRows}),
             mla({element, false, kStagesForManyRows, 2}));
  }
}

void list_sparse(KernelList& list) {
  for (const int columns : {kernels::kMlaKeyColumns, kernels::kLatentColumns}) {
    for (const Element element : kHalves) list.add(sparse(element, false, columns));
    list.add(sparse(Element::bfloat16, true, columns));
  }
}

}  // namespace truetile::gpu::sm90
