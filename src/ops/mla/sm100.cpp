// Blackwell's kernel for MLA decode.
#include <numeric>

#include "dispatch/config_source.hpp"
#include "ops/mla/plan.hpp"

namespace truetile::gpu::sm100 {
namespace {

using kernels::sm100::MlaConfig;

class Mla final : public MlaKernel {
 public:
  explicit Mla(const MlaConfig& config)
      : MlaKernel({dispatch::kSm100, true, dispatch::Job::mla_decode},
                  {dtype_of(config.element), false, false}, MlaConfig::tile(), 1),
        config(config) {}

  KernelSpec spec() const override {
    return {.name = text("sm100_mla_decode_", short_name(config.element), "_2cta"),
            .header = "mla/sm100_decode.cuh",
            .type = text("sm100::MlaDecode<sm100::MlaConfig", source_of(config), ">"),
            .params = "MlaParams",
            .threads = MlaConfig::threads(),
            .shared_bytes = MlaConfig::shared_bytes(),
            .cluster_size = MlaConfig::tile().cluster_size};
  }

  // Pages stand in for heads, so that each has a sliding view.
  void launch(const MlaProblem& problem, const AttentionOutputs& outputs,
              Launches& launches) const override {
    const int rows = std::gcd(problem.table.page_size, kernels::sm100::kMostPieceRows);
    TensorView pages = problem.k;
    std::swap(pages.shape[0], pages.shape[2]);
    std::swap(pages.strides[0], pages.strides[2]);
    launch_with(launches.tensor_map(pages, true, rows, kernels::sm100::kSliceDepth), rows, problem,
                outputs, launches);
  }

  const MlaConfig config;
};

}  // namespace

void rank_mla(Ranking<MlaKernel>& ranking, const MlaProblem& problem) {
  if (!ranking.is_for(dispatch::kSm100) || problem.sparse) return;
  const bool fits = problem.k.dtype != DType::float8_e4m3fn && loads_by_tma(problem);
  ranking.add(variant_of<Mla>(MlaConfig{element_of(problem.attention.dtype)}),
              "Blackwell's own tensor cores",
              fits ? "" : "it takes a 16-bit cache whose pages have a multiple of 8 keys");
}

void list_mla(KernelList& list) {
  for (const kernels::Element element : kHalves) list.add(variant_of<Mla>(MlaConfig{element}));
}

}  // namespace truetile::gpu::sm100
