// The gradients of biases, on Hopper and in the portable family.
#include <algorithm>
#include <limits>

#include "dispatch/config_source.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu {
namespace {

using kernels::BiasForm;
using kernels::BiasGradientOutput;

constexpr std::array kHopperDims = {64, 128};

const AuxiliaryKernel kAddBiasSquares({"add_bias_squares", "attention/bias_gradient.cuh",
                                       "AddBiasSquares", "BiasGradientOutput",
                                       kernels::kAddBiasThreads});

dispatch::Grid bias_grid(int64_t ctas) {
  if (ctas > std::numeric_limits<int>::max())
    fail<Unsupported>("a bias has a gradient of ", ctas,
                      " tiles; a GPU call takes fewer than 2^31");
  return {ctas, Start::after_previous};
}

// What the parameters of both families have.
void describe(auto& params, const BiasGradientCall& call, const BiasGradientOutput& output) {
  const AttentionProblem& problem = call.problem;
  params.statistics = row_table(problem, call.statistics);
  params.band = problem.band;
  params.heads_per_kv_head =
      static_cast<kernels::u32>(problem.shape.heads / problem.shape.kv_heads);
  params.output = output;
  set_dropout_and_masking(params, problem);
}

class PortableGradient final : public BiasGradientKernel {
 public:
  explicit PortableGradient(const kernels::sm80::BiasGradientConfig& config)
      : BiasGradientKernel({dispatch::kPortable}, {.element = config.element,
                                                   .head_dim = 2 * kernels::sm80::kBiasSide,
                                                   .value_dim = 2 * kernels::sm80::kBiasSide,
                                                   .dropout = config.dropout,
                                                   .chooses_scores = true,
                                                   .masked = true,
                                                   .dense_bias = true,
                                                   .relative_bias = true}),
        config(config) {}

  KernelSpec spec() const override {
    return {.name = text("sm80_attention_bias_gradient_", short_name(config.element),
                         config.dropout ? "_dropout" : ""),
            .header = "attention/sm80_bias_gradient.cuh",
            .type = text("sm80::BiasGradient<sm80::BiasGradientConfig", source_of(config), ">"),
            .params = "sm80::BiasGradientParams",
            .threads = kernels::sm80::kBiasThreads,
            .shared_bytes = kernels::sm80::kBiasSharedBytes};
  }

  const kernels::sm80::BiasGradientConfig config;

 protected:
  int side() const override { return kernels::sm80::kBiasSide; }

  void launch_pieces(const BiasGradientCall& call, const BiasGradientOutput& output,
                     Launches& launches) const override {
    const AttentionProblem& problem = call.problem;
    const AttentionInputs& inputs = call.tensors.inputs;
    kernels::sm80::BiasGradientParams params = {
        .queries = {rows_of(problem, inputs.q), rows_of(problem, call.tensors.dout)},
        .keys = {rows_of(problem, inputs.k), rows_of(problem, inputs.v)},
        .scores = score_params(problem, true)};
    describe(params, call, output);
    launches.launch(*this, bias_grid(output.lines.pieces()), params);
  }
};

class HopperGradient final : public BiasGradientKernel {
 public:
  explicit HopperGradient(const kernels::sm90::BiasGradientConfig& config)
      : BiasGradientKernel({dispatch::kSm90}, {.element = config.element,
                                               .head_dim = config.dim,
                                               .value_dim = config.dim,
                                               .dropout = config.dropout,
                                               .masked = true,
                                               .dense_bias = config.bias == BiasForm::dense,
                                               .relative_bias = config.bias == BiasForm::relative}),
        config(config) {}

  KernelSpec spec() const override {
    return {.name = text("sm90_attention_bias_gradient_", short_name(config.element), "_d",
                         config.dim, name_of(config.bias), config.dropout ? "_dropout" : ""),
            .header = "attention/sm90_bias_gradient.cuh",
            .type = text("sm90::BiasGradient<sm90::BiasGradientConfig", source_of(config), ">"),
            .params = "sm90::BiasGradientParams",
            .threads = kernels::sm90::BiasGradientConfig::threads(),
            .shared_bytes = config.shared_bytes()};
  }

  const kernels::sm90::BiasGradientConfig config;

 protected:
  int side() const override { return kernels::kMaskSide; }

  void launch_pieces(const BiasGradientCall& call, const BiasGradientOutput& output,
                     Launches& launches) const override {
    const AttentionProblem& problem = call.problem;
    const auto map = [&](const TensorView& tensor) {
      return launches.tensor_map(tensor, false, side(), kernels::sm90::BiasGradientConfig::kChunk);
    };
    const AttentionInputs& inputs = call.tensors.inputs;
    const int64_t pieces = bias_grid(output.lines.pieces()).ctas;
    const kernels::Tiling tiling = {
        .heads = static_cast<int>(output.lines.matrices()),
        .clusters = launches.sms(),
        .uneven = output.lines.sharing == kernels::BiasLines::Sharing::diagonals};
    kernels::sm90::BiasGradientParams params = {
        .queries = {map(inputs.q), map(call.tensors.dout)},
        .keys = {map(inputs.k), map(inputs.v)},
        .bias = bias_source(problem, side(), launches),
        .scores = score_params(problem, false),
        .order = tiling.order(1, static_cast<int>(pieces / tiling.heads), 1)};
    const bool overlaps = call.own_counter != nullptr;
    if (pieces > launches.sms()) params.counter = overlaps ? call.own_counter : launches.counters();
    describe(params, call, output);
    launches.launch(*this,
                    {std::min<int64_t>(pieces, launches.sms()),
                     overlaps ? Start::early : Start::after_previous},
                    params);
  }
};

}  // namespace

void BiasGradientKernel::launch(const BiasGradientCall& call, Launches& launches) const {
  for_each_bias_gradient(
      call.problem.shape, call.tensors.gradients,
      [&](const TensorView& result, kernels::BiasLines lines) {
        constexpr int64_t kPiecesPerSm = 3;
        lines.side = side();
        if (lines.shared_by_batch && lines.pieces() > 0) {
          const int64_t wanted = kPiecesPerSm * launches.sms() * kernels::kMaskSide / lines.side;
          lines.parts = static_cast<int>(
              std::clamp<int64_t>(wanted / lines.pieces(), 1, std::max(lines.batch, 1)));
        }
        BiasGradientOutput output = {lines, nullptr, result.data, element_of(result.dtype)};
        const bool adds = lines.sharing != kernels::BiasLines::Sharing::none || lines.parts > 1;
        if (adds && lines.pieces() > 0) {
          output.squares = static_cast<float*>(launches.scratch(
              bias_grid(lines.pieces()).ctas * lines.side * lines.side * sizeof(float)));
        }
        if (lines.pieces() > 0) launch_pieces(call, output, launches);
        if (adds) {
          launches.launch(kAddBiasSquares,
                          bias_grid(ceil_div<int64_t>(result.size() * lines.adders(),
                                                      kernels::kAddBiasThreads)),
                          output, "adds up the scores that share an element of a bias");
        }
      });
}

void rank_bias_gradient(Ranking<BiasGradientKernel>& ranking, const AttentionProblem& problem) {
  const kernels::Element element = element_of(problem.dtype);
  const bool dropout = problem.dropout.has_value();
  const BiasForm form = bias_form(problem).value_or(BiasForm::none);
  const auto* const dim = std::ranges::lower_bound(
      kHopperDims, std::max(problem.shape.head_dim, problem.shape.value_dim));
  if (form != BiasForm::none && dim != kHopperDims.end() && problem.shape.batch > 0) {
    ranking.add(
        variant_of<HopperGradient>(kernels::sm90::BiasGradientConfig{element, *dim, form, dropout}),
        "the gradient of a bias");
  }
  ranking.add(variant_of<PortableGradient>(kernels::sm80::BiasGradientConfig{element, dropout}),
              "the gradient of any bias");
}

void list_bias_gradient(KernelList& list) {
  for (const kernels::Element element : kHalves) {
    for (const bool dropout : {false, true}) {
      list.add(variant_of<PortableGradient>(kernels::sm80::BiasGradientConfig{element, dropout}));
      for (const int dim : kHopperDims) {
        for (const BiasForm form : {BiasForm::dense, BiasForm::relative})
          list.add(variant_of<HopperGradient>(
              kernels::sm90::BiasGradientConfig{element, dim, form, dropout}));
      }
    }
  }
  list.add(kAddBiasSquares);
}

}  // namespace truetile::gpu
