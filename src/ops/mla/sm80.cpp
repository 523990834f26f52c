// The portable kernel for MLA decode.
#include "dispatch/config_source.hpp"
#include "ops/mla/plan.hpp"

namespace truetile::gpu::sm80 {
namespace {

using kernels::sm80::MlaConfig;

class Mla final : public MlaKernel {
 public:
  explicit Mla(const MlaConfig& config)
      : MlaKernel({config.loader_warps > 0 ? dispatch::kSm90 : dispatch::kPortable},
                  {dtype_of(config.element), config.fp8, true,
                   config.sparse ? std::vector{kernels::kMlaKeyColumns, kernels::kLatentColumns}
                                 : std::vector<int>{}},
                  config.tile(), config.strips == 1 ? kCtasAtOnce : 1),
        config(config) {}

  KernelSpec spec() const override {
    return {.name = text(config.loader_warps > 0 ? "sm90_" : "sm80_",
                         config.sparse ? "sparse_attention_" : "mla_decode_",
                         short_name(config.element), config.fp8 ? "_e4m3" : "",
                         config.strips == 1 ? "_few" : "_many"),
            .header = "mla/sm80_decode.cuh",
            .type = text("sm80::MlaDecode<sm80::MlaConfig", source_of(config), ">"),
            .params = "MlaParams",
            .threads = config.threads(),
            .shared_bytes = config.shared_bytes(),
            .ctas_per_sm = config.loader_warps > 0 ? kCtasAtOnce : 1};
  }

  void launch(const MlaProblem& problem, const AttentionOutputs& outputs,
              Launches& launches) const override {
    launch_with({}, 1, problem, outputs, launches);
  }

  const MlaConfig config;
};

const Mla& mla(const MlaConfig& config) { return variant_of<Mla>(config); }

// Hopper's own kernel would multiply 64 rows.
const Mla& with_loaders(kernels::Element element) { return mla({element, false, 1, true, 2}); }

}  // namespace

void rank_few_heads(Ranking<MlaKernel>& ranking, const MlaProblem& problem) {
  if (problem.sparse && !problem.has_fp8_cache() &&
      problem.attention.shape.heads <= kernels::kWarpRows)
    ranking.add(with_loaders(element_of(problem.attention.dtype)),
                "so few heads fill only 16 rows");
}

void rank_mla(Ranking<MlaKernel>& ranking, const MlaProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  const int strips = shape.queries * shape.heads > kernels::kWarpRows ? 2 : 1;
  ranking.add(mla({element_of(problem.attention.dtype), problem.has_fp8_cache(), strips,
                   problem.sparse.has_value()}),
              dispatch::kPortableReason);
}

void list_mla(KernelList& list, bool sparse) {
  for (const kernels::Element element : kHalves) {
    if (sparse) list.add(with_loaders(element));
    for (const bool fp8 : {false, true}) {
      if (!sparse || !fp8 || element == kernels::Element::bfloat16)
        list.add(mla({element, fp8, 1, sparse}), mla({element, fp8, 2, sparse}));
    }
  }
}

}  // namespace truetile::gpu::sm80
