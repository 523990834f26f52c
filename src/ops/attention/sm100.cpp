// Blackwell's attention kernels: which of them suits a problem, and their launches.
#include <algorithm>

#include "attention/sm100_params.hpp"
#include "dispatch/config_source.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu::sm100 {
namespace {

using dispatch::Job;
using kernels::Element;
using kernels::panel_columns;
using kernels::sm100::BackwardConfig;
using kernels::sm100::ForwardConfig;
using kernels::sm100::kBlockColumns;
using kernels::sm100::kLanes;
using kernels::sm100::kSliceDepth;

struct Dims {
  int head;
  int value;
};

// Backward has the last two.
constexpr std::array<Dims, 3> kDims = {{{64, 64}, {128, 128}, {192, 128}}};

class Forward final : public ForwardKernel {
 public:
  explicit Forward(const ForwardConfig& config)
      : ForwardKernel({dispatch::kSm100, config.cluster_size == 2, Job::attention_forward},
                      {config.element, config.head_dim, config.value_dim}),
        config(config) {}

  KernelSpec spec() const override {
    return {
        .name = text("sm100_attention_forward_", short_name(config.element), "_d", config.head_dim,
                     "_v", config.value_dim, config.cluster_size == 2 ? "_2cta" : ""),
        .header = "attention/sm100_forward.cuh",
        .type = text("sm100::AttentionForward<sm100::ForwardConfig", source_of(config), ">"),
        .params = "sm100::ForwardParams",
        .threads = kernels::sm100::kAttentionThreads,
        .shared_bytes = config.shared_bytes(),
        .cluster_size = config.cluster_size};
  }

  void launch(const AttentionProblem& problem, const AttentionInputs& inputs,
              const AttentionOutputs& outputs, Launches& launches) const override {
    const AttentionMaps maps = {problem, launches};
    const int cluster_size = config.cluster_size;
    kernels::sm100::ForwardParams params = {.out = rows_of(problem, outputs.out)};
    params.q = params.k = params.v = maps.input(inputs.q, kernels::kWarpgroupRows, kSliceDepth);
    if (problem.shape.keys > 0) {  // an empty tensor has no map
      params.k = maps.input(inputs.k, kBlockColumns / cluster_size, kSliceDepth);
      params.v = maps.input(inputs.v, kSliceDepth, panel_columns(config.value_dim / cluster_size));
    }
    launch_with(params, false, {false, config.cluster_queries(), cluster_size}, problem, outputs,
                launches);
  }

  const ForwardConfig config;
};

class Backward final : public BackwardKernel {
 public:
  explicit Backward(const BackwardConfig& config)
      : BackwardKernel({dispatch::kSm100, true, Job::attention_backward},
                       {config.element, config.head_dim, BackwardConfig::value_dim},
                       {.tile = {true, kPair * kLanes, kPair}}),
        config(config) {}

  KernelSpec spec() const override {
    return {.name = text("sm100_attention_backward_", short_name(config.element), "_d",
                         config.head_dim, "_v", BackwardConfig::value_dim, "_2cta"),
            .header = "attention/sm100_backward.cuh",
            .type = text("sm100::AttentionBackward<sm100::BackwardConfig", source_of(config), ">"),
            .params = "sm100::BackwardParams",
            .threads = kernels::sm100::kAttentionThreads,
            .shared_bytes = BackwardConfig::shared_bytes(),
            .cluster_size = kPair};
  }

  void launch(const BackwardCall& call, Launches& launches) const override {
    const AttentionMaps maps = {call.problem, launches};
    const auto& [k, v] = call.resident;
    const auto& [q, dout] = call.streamed;
    const int columns = panel_columns(config.head_dim / kPair);
    const kernels::sm100::BackwardParams params = {
        .k = maps.input(k, kLanes, kSliceDepth),
        .k_by_columns = maps.input(k, kPair * kLanes, columns),
        .v = maps.input(v, kLanes, kSliceDepth),
        .q = maps.input(q, kBlockColumns / kPair, kSliceDepth),
        .q_by_columns = maps.input(q, config.column_slice_depth(), columns),
        .dout = maps.input(dout, kBlockColumns / kPair, kSliceDepth),
        .query_sums = maps.input(call.query_sums.value_or(TensorView{}), kernels::kWarpThreads,
                                 kernels::kSumPanelColumns),
        .dk = rows_of(call.problem, call.gradients.head),
        .dv = rows_of(call.problem, call.gradients.value)};
    launch_with(params, call, launches);
  }

  const BackwardConfig config;

 private:
  static constexpr int kPair = BackwardConfig::cluster_size;
};

const Forward& forward(Element element, Dims dims, int cluster_size) {
  return variant_of<Forward>(ForwardConfig{element, dims.head, dims.value, cluster_size});
}

const Backward& backward(Element element, Dims dims) {
  return variant_of<Backward>(BackwardConfig{element, dims.head});
}

bool holds(Dims dims, const AttentionShape& shape) {
  return dims.head >= shape.head_dim && dims.value >= shape.value_dim;
}

// The smallest that hold the problem's, or else the largest.
Dims dims_of(const AttentionShape& shape) {
  return *std::find_if(kDims.begin(), kDims.end() - 1,
                       [&](Dims dims) { return holds(dims, shape); });
}

std::string_view misfit(const AttentionProblem& problem) {
  if (!holds(kDims.back(), problem.shape)) return "it takes dims up to 192, and 128 for values";
  if (problem.dropout || modifies_scores(problem))
    return "it takes no dropout, softcap or ALiBi, and no scale under 2^-60";
  return {};
}

std::string_view backward_misfit(const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  if (holds(kDims.front(), shape)) return "half of its MMAs would work on padding";
  if (problem.deterministic) return "it adds to dQ in no fixed order";
  if (shape.keys > kMostFusedKeys) return "so many additions to its dQ would lose the last bits";
  return shape.queries == 0 ? "there are no queries" : misfit(problem);
}

}  // namespace

// A pair takes 512 queries at once, which wastes too much beside a mask's edge or a sequence's end.
void rank_forward(Ranking<ForwardKernel>& ranking, const AttentionProblem& problem) {
  if (!ranking.is_for(dispatch::kSm100)) return;
  const Dims dims = dims_of(problem.shape);
  const kernels::Band& band = problem.band;
  const bool forced = ranking.settings.two_cta == TwoCta::on;
  const bool pays = dims.head > kDims.front().head && !problem.packed &&
                    visible_pairs(band) == int64_t{band.queries} * band.keys &&
                    (band.queries >= 4096 || (band.queries - 1) / (2 * kLanes) % 2 == 1);
  const auto add = [&](int cluster_size, std::string_view reason) {
    ranking.add(forward(element_of(problem.dtype), dims, cluster_size), reason, misfit(problem));
  };
  if (forced || pays)
    add(2, forced ? "two_cta is set to 'on'" : "without a mask, a pair shares K and V");
  add(1, "Blackwell's own tensor cores");
  if (!forced && !pays) add(2, "a pair pays only without a mask, from dim 128 on");
}

void rank_dkdv(Ranking<BackwardKernel>& ranking, const AttentionProblem& problem) {
  if (!ranking.is_for(dispatch::kSm100)) return;
  const Dims dims = holds(kDims[1], problem.shape) ? kDims[1] : kDims[2];
  ranking.add(backward(element_of(problem.dtype), dims),
              "all gradients in one pass on Blackwell's own tensor cores",
              backward_misfit(problem));
}

void list_forward(KernelList& list) {
  for (const Dims dims : kDims) {
    for (const Element element : kHalves)
      list.add(forward(element, dims, 1), forward(element, dims, 2));
  }
}

void list_backward(KernelList& list) {
  for (const Element element : kHalves)
    list.add(backward(element, kDims[1]), backward(element, kDims[2]));
}

}  // namespace truetile::gpu::sm100
