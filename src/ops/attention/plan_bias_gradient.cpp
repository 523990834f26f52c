// The gradients of biases, which one portable kernel gives on every GPU.
#include <limits>

#include "dispatch/config_source.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu {
namespace {

using kernels::sm80::BiasGradientConfig;
using kernels::sm80::kBiasThreads;

constexpr const char* kBiasHeader = "attention/sm80_bias_gradient.cuh";
constexpr const char* kBiasParams = "sm80::BiasGradientParams";

const AuxiliaryKernel kAddBiasSquares({"add_bias_squares", kBiasHeader, "sm80::AddBiasSquares",
                                       kBiasParams, kBiasThreads});

dispatch::Grid bias_grid(int64_t ctas) {
  if (ctas > std::numeric_limits<int>::max())
    fail<Unsupported>("a bias has a gradient of ", ctas,
                      " tiles; a GPU call takes fewer than 2^31");
  return {ctas, Start::after_previous};
}

}  // namespace

KernelSpec BiasGradientKernel::spec() const {
  return {.name = text("sm80_attention_bias_gradient_", short_name(config.element),
                       config.dropout ? "_dropout" : ""),
          .header = kBiasHeader,
          .type = text("sm80::BiasGradient<sm80::BiasGradientConfig", source_of(config), ">"),
          .params = kBiasParams,
          .threads = kBiasThreads,
          .shared_bytes = config.shared_bytes()};
}

void BiasGradientKernel::launch(const AttentionProblem& problem, const AttentionBackward& tensors,
                                kernels::Statistic* statistics, Launches& launches) {
  using kernels::BiasLines;
  const AttentionInputs& inputs = tensors.inputs;
  for_each_bias_gradient(
      problem.shape, tensors.gradients, [&](const TensorView& result, const BiasLines& lines) {
        kernels::sm80::BiasGradientParams params = {
            .queries = {rows_of(problem, inputs.q), rows_of(problem, tensors.dout)},
            .keys = {rows_of(problem, inputs.k), rows_of(problem, inputs.v)},
            .statistics = row_table(problem, statistics),
            .scores = score_params(problem, true),
            .band = problem.band,
            .heads_per_kv_head =
                static_cast<kernels::u32>(problem.shape.heads / problem.shape.kv_heads),
            .lines = lines,
            .result = result.data,
            .element = element_of(result.dtype)};
        set_dropout_and_masking(params, problem);
        const dispatch::Grid grid = bias_grid(lines.matrices() * lines.count());
        const bool shares = lines.sharing != BiasLines::Sharing::none;
        if (shares) {
          params.squares = static_cast<float*>(
              launches.scratch(grid.ctas * BiasLines::kSide * BiasLines::kSide * sizeof(float)));
        }
        if (grid.ctas > 0) {
          launches.launch(variant_of<BiasGradientKernel>(BiasGradientConfig{
                              element_of(problem.dtype), problem.dropout.has_value()}),
                          grid, params, "the gradient of a bias");
        }
        if (shares) {
          launches.launch(
              kAddBiasSquares,
              bias_grid(ceil_div<int64_t>(result.size(), kBiasThreads / kernels::kWarpThreads)),
              params, "adds up the scores that share an element of a bias");
        }
      });
}

void BiasGradientKernel::list(KernelList& list) {
  for (const kernels::Element element : kHalves) {
    for (const bool dropout : {false, true})
      list.add(variant_of<BiasGradientKernel>(BiasGradientConfig{element, dropout}));
  }
  list.add(kAddBiasSquares);
}

}  // namespace truetile::gpu
