#include "cuda/attention_forward.hpp"

#include "cuda/attention_launch.hpp"
#include "cuda/attention_trial.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/gather.hpp"
#include "cuda/registry.hpp"
#include "plan/attention_forward.hpp"

namespace truetile::cuda {
namespace {

using kernels::panel_columns;
using plan::ForwardConfig;
using plan::ForwardKernel;

// What the parameters of both families have in common.
void launch_attention(auto& params, bool biased, plan::TileShape tile,
                      const runtime::Kernel& kernel, const AttentionProblem& problem,
                      const AttentionOutputs& outputs, runtime::Stream& stream,
                      plan::Resources resources) {
  const Grid grid = schedule(problem, tile, problem.shape.heads, resources, stream);
  if (outputs.lse) params.lse = row_table(problem, static_cast<float*>(outputs.lse->data));
  if (outputs.residual)
    params.unrounded.residual = rows_of<kernels::u8>(problem, residual_rows(*outputs.residual));
  if (outputs.out.dtype == DType::float32)
    params.unrounded.out = rows_of<float>(problem, outputs.out);
  params.sinks = problem.sinks;
  params.scores = plan::score_params(problem, biased);
  params.schedule = grid.schedule;
  if (problem.dropout) params.dropout = *problem.dropout;
  params.heads_per_kv_head =
      static_cast<kernels::u32>(problem.shape.heads / problem.shape.kv_heads);
  kernel.launch(stream, grid.blocks, params, runtime::Kernel::Start::early);
}

kernels::sm90::ForwardParams tensors_of(const ForwardConfig& config,
                                        const AttentionProblem& problem,
                                        const AttentionInputs& inputs, const TensorView& out) {
  kernels::sm90::ForwardParams params = {};
  params.q = map_of(problem, inputs.q, kernels::kWarpgroupRows, panel_columns(config.head_dim));
  if (problem.shape.keys > 0) {
    const int rows = config.block_keys / config.cluster_size;
    params.k = map_of(problem, inputs.k, rows, panel_columns(config.head_dim));
    params.v = map_of(problem, inputs.v, rows, panel_columns(config.value_dim));
  } else {
    params.k = params.v = params.q;  // an empty tensor has no map, and nothing will be loaded
  }
  if (out.dtype == DType::float32) return params;
  params.out = output_of(problem, out,
                         kernels::sm90::store_columns(config.value_dim, config.staging_columns));
  return params;
}

void launch_attention(const Proven<ForwardKernel>& forward, const AttentionProblem& problem,
                      AttentionInputs inputs, const AttentionOutputs& outputs,
                      runtime::Stream& stream, plan::Resources resources) {
  for (TensorView* tensor : {&inputs.q, &inputs.k, &inputs.v}) {
    if (tensor->size() > 0) *tensor = addressable(*tensor, stream);
  }
  if (const auto* const config = std::get_if<ForwardConfig>(&forward.config)) {
    auto params = tensors_of(*config, problem, inputs, outputs.out);
    launch_attention(params, config->alibi,
                     {false, config->cluster_queries(), config->cluster_size}, forward.kernel,
                     problem, outputs, stream, resources);
  } else {
    kernels::sm80::ForwardParams params = {rows_of(problem, inputs.q), rows_of(problem, inputs.k),
                                           rows_of(problem, inputs.v),
                                           rows_of(problem, outputs.out)};
    const int rows = std::get<kernels::sm80::ForwardConfig>(forward.config).shape.rows();
    launch_attention(params, plan::modifies_scores(problem), {false, rows, 1, false},
                     forward.kernel, problem, outputs, stream, resources);
  }
}

std::string check_forward(const ForwardKernel& config, const runtime::Kernel& kernel,
                          runtime::Stream& stream) {
  for (AttentionTrial& trial : forward_trials(config)) {
    std::string fault = trial.check_forward(&stream, [&](const auto&... call) {
      launch_attention({config, kernel}, call..., stream, kTrialResources);
    });
    if (!fault.empty()) return fault;
  }
  return {};
}

}  // namespace

void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs, const Execution& execution) {
  enqueue(inputs.q.device, execution, [&](runtime::Stream& stream) {
    const runtime::Gpu& gpu = stream.gpu();
    const auto ranking = plan::rank_forward(problem, target_of(gpu), execution.settings);
    if (outputs.out.size() == 0) return;
    require_writable("out", outputs.out);
    require_aligned("residual", outputs.residual);
    launch_attention(first_proven(stream, ranking, check_forward), problem, inputs, outputs, stream,
                     resources_of(gpu));
  });
}

}  // namespace truetile::cuda
