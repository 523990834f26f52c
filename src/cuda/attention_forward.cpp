#include "cuda/attention_forward.hpp"

#include "cuda/attention_launch.hpp"
#include "cuda/attention_trial.hpp"
#include "cuda/gather.hpp"
#include "cuda/registry.hpp"
#include "plan/attention_forward.hpp"

namespace truetile::cuda {
namespace {

using kernels::panel_columns;
using plan::ForwardConfig;

void launch(const Proven<ForwardConfig>& forward, const AttentionProblem& problem,
            const AttentionInputs& inputs, const AttentionOutputs& outputs, runtime::Stream& stream,
            plan::Resources resources) {
  const ForwardConfig& config = forward.config;
  const Grid grid = schedule(problem, {false, config.cluster_queries(), config.cluster_blocks},
                             problem.shape.heads, resources, stream);
  const auto input_map = [&](const TensorView& tensor, int rows, int columns) {
    return map_of(problem, addressable(tensor, stream), rows, panel_columns(columns));
  };

  kernels::sm90::ForwardParams params = {};
  params.q = input_map(inputs.q, kernels::kWarpgroupRows, config.head_dim);
  if (problem.shape.keys > 0) {
    const int rows = config.block_keys / config.cluster_blocks;
    params.k = input_map(inputs.k, rows, config.head_dim);
    params.v = input_map(inputs.v, rows, config.value_dim);
  } else {
    params.k = params.v = params.q;  // an empty tensor has no map, and nothing will be loaded
  }
  params.out = output_of(problem, outputs.out,
                         kernels::sm90::store_columns(config.value_dim, config.staging_columns));
  if (outputs.lse) params.lse = row_table(problem, static_cast<float*>(outputs.lse->data));
  params.sinks = problem.sinks;
  params.scores = plan::score_params(problem, config.alibi);
  params.schedule = grid.schedule;
  params.heads_per_kv_head =
      static_cast<kernels::u32>(problem.shape.heads / problem.shape.kv_heads);
  forward.kernel.launch(stream, grid.blocks, params, runtime::Kernel::Start::early);
}

std::string self_check(const ForwardConfig& config, const runtime::Kernel& kernel,
                       runtime::Stream& stream) {
  for (AttentionTrial& trial : forward_trials(config)) {
    std::string fault = trial.check_forward(&stream, [&](const auto&... call) {
      launch({config, kernel}, call..., stream, kTrialResources);
    });
    if (!fault.empty()) return fault;
  }
  return {};
}

}  // namespace

void attention_forward(const AttentionProblem& problem, const AttentionInputs& inputs,
                       const AttentionOutputs& outputs, const Execution& execution) {
  const runtime::Gpu& gpu = runtime::Gpu::at(inputs.q.device.index);
  const auto ranking = plan::rank_forward(problem, target_of(gpu), execution.settings);
  if (outputs.out.size() == 0) return;
  require_writable("out", outputs.out);
  const runtime::CurrentGpu current(gpu);
  runtime::Stream stream(gpu, execution.stream, &execution.scratch);
  launch(first_proven(gpu, ranking, self_check), problem, inputs, outputs, stream,
         resources_of(gpu));
}

}  // namespace truetile::cuda
