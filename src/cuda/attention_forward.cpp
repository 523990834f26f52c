#include "cuda/attention_forward.hpp"

#include <algorithm>

#include "cuda/attention_trial.hpp"
#include "cuda/gather.hpp"
#include "cuda/registry.hpp"
#include "plan/attention_forward.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

using kernels::panel_columns;
using kernels::u32;
using plan::ForwardConfig;
using runtime::tensor_map;

void launch(const Proven<ForwardConfig>& forward, const AttentionProblem& problem,
            const AttentionInputs& inputs, const AttentionOutputs& outputs, runtime::Stream& stream,
            int multiprocessors) {
  const ForwardConfig& config = forward.config;
  const TensorView& out = outputs.out;
  const int clusters = multiprocessors / config.cluster_blocks;

  kernels::sm90::ForwardParams params = {};
  params.order = plan::order_tiles(problem, config, clusters, stream.gpu().l2_bytes());
  params.q = tensor_map(addressable(inputs.q, stream), kernels::kWarpgroupRows,
                        panel_columns(config.head_dim));
  if (problem.shape.keys > 0) {
    const int rows = config.block_keys / config.cluster_blocks;
    params.k = tensor_map(addressable(inputs.k, stream), rows, panel_columns(config.head_dim));
    params.v = tensor_map(addressable(inputs.v, stream), rows, panel_columns(config.value_dim));
  } else {
    params.k = params.v = params.q;  // an empty tensor has no map, and nothing will be loaded
  }
  params.out = tensor_map(out, kernels::kWarpRows, config.staging_panel_columns());
  params.out_data = static_cast<kernels::u16*>(out.data);
  params.out_batch_stride = out.strides[0];
  params.out_row_stride = out.strides[1];
  params.out_head_stride = out.strides[2];
  params.out_columns = static_cast<int>(problem.shape.value_dim);
  params.lse = outputs.lse ? static_cast<float*>(outputs.lse->data) : nullptr;
  params.sinks = problem.sinks;
  params.scores = plan::score_params(problem, config);
  params.band = problem.band;
  params.heads_per_kv_head = static_cast<u32>(problem.shape.heads / problem.shape.kv_heads);

  const u32 launched = std::min<u32>(params.order.tiles, clusters);
  params.tile_counter = params.order.tiles > launched ? stream.counter() : nullptr;
  forward.kernel.launch(stream, launched * config.cluster_blocks, params,
                        runtime::Kernel::Start::early);
}

std::string self_check(const ForwardConfig& config, const runtime::Kernel& kernel,
                       runtime::Stream& stream) {
  constexpr int kMultiprocessors = 4;  // so few that each block works through several tiles
  for (AttentionTrial& trial : forward_trials(config)) {
    std::string fault = trial.run_on_gpu(stream, [&](const auto&... call) {
      launch({config, kernel}, call..., stream, kMultiprocessors);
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
  if (!runtime::tma_can_address(outputs.out)) {
    fail("out has address ", outputs.out.data, " and strides ", strides_of(outputs.out),
         "; on a GPU its last stride must be 1 and its rows must start on 16-byte boundaries");
  }
  const runtime::CurrentGpu current(gpu);
  runtime::Stream stream(gpu, execution.stream, &execution.scratch);
  launch(first_proven(gpu, ranking, self_check), problem, inputs, outputs, stream,
         gpu.multiprocessors());
}

}  // namespace truetile::cuda
