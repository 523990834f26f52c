#include "cuda/attention_backward.hpp"

#include <optional>

#include "attention/params.hpp"
#include "cuda/attention_launch.hpp"
#include "cuda/attention_trial.hpp"
#include "cuda/backward_helpers.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/gather.hpp"
#include "cuda/registry.hpp"
#include "plan/attention_backward.hpp"

namespace truetile::cuda {
namespace {

using kernels::panel_columns;
using kernels::sm90::BackwardParams;
using kernels::sm90::Pass;
using plan::BackwardConfig;
using plan::BackwardKernel;
using Start = runtime::Kernel::Start;

struct Passes {
  std::optional<Proven<BackwardKernel>> keys = {};
  std::optional<Proven<BackwardKernel>> queries = {};
};

// The head_dim-wide and the value_dim-wide tensor of the queries, or of the keys.
struct Pair {
  TensorView head;
  TensorView value;
};

bool is_portable(const BackwardKernel& kernel) {
  return !std::holds_alternative<BackwardConfig>(kernel);
}

int head_dim_of(const BackwardKernel& kernel) {
  return is_portable(kernel) ? std::get<kernels::sm80::BackwardConfig>(kernel).shape.head_dim
                             : std::get<BackwardConfig>(kernel).head_dim;
}

class BackwardLaunch {
 public:
  BackwardLaunch(const AttentionProblem& problem, const AttentionBackward& tensors,
                 plan::Resources resources, runtime::Stream& stream)
      : problem_(problem), tensors_(tensors), resources_(resources), stream_(stream) {
    for (TensorView* tensor : {&tensors_.inputs.q, &tensors_.inputs.k, &tensors_.inputs.v,
                               &tensors_.out, &tensors_.dout}) {
      if (tensor->size() > 0) *tensor = addressable(*tensor, stream);
    }
    split_.group = static_cast<kernels::u32>(problem.shape.heads / problem.shape.kv_heads);
  }

  // The query pass does not wait for the kernel before it, which may be the key pass or another
  // thread's. So all that it needs is launched before the key pass, and its counter is its own.
  void run(const Passes& passes) {
    const AttentionGradients& gradients = tensors_.gradients;
    Pair key_results = {gradients.dk, gradients.dv};
    Grid key_grid;
    Grid query_grid;
    statistics_ = Statistics(tensors_.lse.size(), stream_);
    if (passes.keys) {
      const BackwardKernel& config = passes.keys->config;
      split_ = plan::split_heads(problem_, config, resources_.multiprocessors);
      if (split_.parts > 1) key_results = {parts_of(gradients.dk), parts_of(gradients.dv)};
      if (plan::pass_of(config) == Pass::fused)
        query_sums_ = sums_of(gradients.dq, head_dim_of(config));
      key_grid = grid_of(config, problem_.shape.kv_heads * split_.parts);
    }
    if (passes.queries) query_grid = grid_of(passes.queries->config, problem_.shape.heads);
    prepare(tensors_, statistics_, query_sums_, stream_);

    const Pair queries = {tensors_.inputs.q, tensors_.dout};
    const Pair keys = {tensors_.inputs.k, tensors_.inputs.v};
    if (passes.keys) launch(*passes.keys, key_grid, keys, queries, key_results, Start::early);
    if (passes.queries) {
      launch(*passes.queries, query_grid, queries, keys, {gradients.dq},
             passes.keys ? Start::early : Start::after_previous);
    }

    if (passes.keys && query_sums_) {
      round_sums(*query_sums_, is_portable(passes.keys->config), problem_.scale, gradients.dq,
                 stream_);
    }
    if (split_.parts > 1) {
      add_parts(key_results.head, gradients.dk, stream_);
      add_parts(key_results.value, gradients.dv, stream_);
    }
    if (gradients.dsinks) sink_gradient(problem_, statistics_, *gradients.dsinks, stream_);
  }

 private:
  TensorView in_scratch(DType dtype, std::initializer_list<std::int64_t> shape) {
    TensorView tensor = TensorView::contiguous(nullptr, dtype, shape, tensors_.out.device);
    tensor.data = stream_.scratch(tensor.size() * size_of(dtype));
    return tensor;
  }

  TensorView parts_of(const TensorView& result) {
    const auto& shape = result.shape;
    return in_scratch(result.dtype,
                      {shape[0], shape[1], shape[2] * split_.parts * split_.terms(), shape[3]});
  }

  // Each head's rows are kept together, so that a block's additions fall on adjacent lines.
  TensorView sums_of(const TensorView& dq, int columns) {
    TensorView sums = in_scratch(DType::float32, {dq.shape[0], dq.shape[2], dq.shape[1], columns});
    std::swap(sums.shape[1], sums.shape[2]);
    std::swap(sums.strides[1], sums.strides[2]);
    return sums;
  }

  Grid grid_of(const BackwardKernel& kernel, std::int64_t heads) {
    const plan::TileShape tile = plan::tile_of(kernel);
    return schedule(problem_, tile, heads, resources_, stream_,
                    tile.rows_are_keys ? nullptr : statistics_.counter);
  }

  void launch(const Proven<BackwardKernel>& pass, const Grid& grid, const Pair& resident,
              const Pair& streamed, const Pair& results, Start start) {
    const auto launch_with = [&](auto&& params) {
      params.statistics = row_table<const kernels::Statistic>(problem_, statistics_.rows);
      params.scores = plan::score_params(problem_, problem_.slopes.data != nullptr);
      params.scale = problem_.scale;
      params.schedule = grid.schedule;
      params.heads = split_;
      if (problem_.dropout) params.dropout = *problem_.dropout;
      pass.kernel.launch(stream_, grid.blocks, params, start);
    };
    const auto rows = [&](const Pair& pair) {
      return kernels::sm80::RowPair{rows_of(problem_, pair.head), rows_of(problem_, pair.value)};
    };
    if (const auto* const tuned = std::get_if<BackwardConfig>(&pass.config)) {
      launch_with(maps_of(*tuned, resident, streamed, results));
    } else {
      launch_with(kernels::sm80::BackwardParams{
          rows(resident), rows(streamed), rows(results),
          rows_of<float>(problem_, query_sums_.value_or(TensorView{}))});
    }
  }

  BackwardParams maps_of(const BackwardConfig& config, const Pair& resident, const Pair& streamed,
                         const Pair& results) const {
    using kernels::sm90::store_columns;
    const int head_box = panel_columns(config.head_dim);
    const int value_box = panel_columns(config.value_dim);
    const int streamed_rows = config.block_columns / config.cluster_size;
    // An empty tensor has no map, and nothing of it will be loaded.
    const Pair& mapped = streamed.head.size() > 0 ? streamed : resident;

    BackwardParams params = {};
    params.resident_head = map_of(problem_, resident.head, kernels::kWarpgroupRows, head_box);
    params.resident_value = map_of(problem_, resident.value, kernels::kWarpgroupRows, value_box);
    params.streamed_head = map_of(problem_, mapped.head, streamed_rows, head_box);
    params.streamed_value = map_of(problem_, mapped.value, streamed_rows, value_box);
    if (query_sums_) {
      params.query_sums =
          map_of(problem_, *query_sums_, kernels::kWarpgroupRows, kernels::kSumPanelColumns);
    }
    params.head_gradient =
        output_of(problem_, results.head, store_columns(config.head_dim, config.staging_columns));
    if (config.pass != Pass::dq) {
      params.value_gradient = output_of(problem_, results.value,
                                        store_columns(config.value_dim, config.staging_columns));
    }
    return params;
  }

  const AttentionProblem& problem_;
  AttentionBackward tensors_;
  plan::Resources resources_;
  runtime::Stream& stream_;
  kernels::HeadSplit split_;
  std::optional<TensorView> query_sums_;
  Statistics statistics_;
};

// Hopper's query pass overlaps the key pass in `passes`, and is checked so. A portable one waits.
std::string check_backward(Passes passes, const BackwardKernel& config,
                           const runtime::Kernel& kernel, runtime::Stream& stream) {
  if (is_portable(config)) passes.keys.reset();
  const Pass pass = plan::pass_of(config);
  (pass == Pass::dq ? passes.queries : passes.keys).emplace(config, kernel);
  const AttentionTrial::Compared compared = {.dq = pass == Pass::dq || pass == Pass::fused,
                                             .dk_and_dv = passes.keys.has_value()};
  for (AttentionTrial& trial : backward_trials(config)) {
    std::string fault = trial.check_backward(&stream, compared, [&](const auto&... call) {
      BackwardLaunch(call..., kTrialResources, stream).run(passes);
    });
    if (!fault.empty()) return fault;
  }
  return {};
}

}  // namespace

void attention_backward(const AttentionProblem& problem, const AttentionBackward& tensors,
                        const Execution& execution) {
  enqueue(tensors.out.device, execution, [&](runtime::Stream& stream) {
    const plan::Target target = target_of(stream.gpu());
    const auto key_passes = plan::rank_key_passes(problem, target, execution.settings);
    const AttentionGradients& gradients = tensors.gradients;
    require_writable("dq", gradients.dq);
    require_writable("dk", gradients.dk);
    require_writable("dv", gradients.dv);
    require_aligned("residual", tensors.residual);

    Passes passes;
    const auto check = [&](auto&&... trial) { return check_backward(passes, trial...); };
    if (gradients.dk.size() > 0) passes.keys.emplace(first_proven(stream, key_passes, check));
    if (gradients.dq.size() > 0 &&
        !(passes.keys && plan::pass_of(passes.keys->config) == Pass::fused)) {
      const auto query_passes = plan::rank_query_passes(problem, target, execution.settings);
      passes.queries.emplace(
          first_proven(stream, query_passes, check, passes.keys ? &passes.keys->kernel : nullptr));
    }
    BackwardLaunch(problem, tensors, resources_of(stream.gpu()), stream).run(passes);
  });
}

}  // namespace truetile::cuda
