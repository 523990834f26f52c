#include "cuda/mla_decode.hpp"

#include "cuda/attention_launch.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/paged_launch.hpp"
#include "cuda/paged_trial.hpp"
#include "cuda/registry.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

using kernels::kFewestTmaRows;
using plan::MlaKernel;

// A row's panels stand in for heads, so that a box is one band of a stage.
kernels::TensorMap map_of_bands(const TensorView& cache) {
  constexpr int kColumns = kernels::panel_columns(kernels::kMlaKeyColumns);
  constexpr int kPanels = kernels::kMlaKeyColumns / kColumns;
  TensorView panels = cache;
  panels.shape[2] = kPanels;
  panels.shape[3] = panels.strides[2] = kColumns;
  return runtime::tensor_map(
      panels, false, kFewestTmaRows, kColumns,
      {.box_heads = kPanels, .in_pairs_of_lines = cache.strides[1] == cache.shape[3]});
}

void launch_mla(const Proven<MlaKernel>& decode, const MlaProblem& problem,
                const AttentionOutputs& outputs, runtime::Stream& stream, int multiprocessors) {
  const plan::PagedDivision division = plan::divide(problem, decode.config, multiprocessors);
  const bool in_bands =
      std::holds_alternative<plan::MlaConfig>(decode.config) && plan::loads_in_bands(problem);
  kernels::CacheSide cache = side_of(problem.k, problem.k_scale);
  if (in_bands) cache.map = map_of_bands(problem.k);
  const kernels::QueryRows q_nope = query_rows(problem, problem.q, stream);
  const kernels::QueryRows q_pe = query_rows(problem, problem.q_pe, stream);
  const float scale = problem.attention.scale;
  kernels::MlaParams params = {
      schedule_paged(problem, outputs, division, in_bands ? kFewestTmaRows : 1, stream),
      cache,
      q_nope,
      q_pe,
      scale,
      plan::modifies_scores(problem.attention, problem.k_scale.constant)};
  launch_paged(decode.kernel, params, division, stream);
}

std::string check_mla(const MlaKernel& config, const runtime::Kernel& kernel,
                      runtime::Stream& stream) {
  const auto shape_of = [](const auto& each) {
    return MlaTrialShape{dtype_of(each.element), each.fp8, each.tile().cluster_size == 1};
  };
  return try_mla(
      on_gpu(stream), std::visit(shape_of, config),
      [&](const MlaProblem& problem, const AttentionOutputs& outputs, int multiprocessors) {
        launch_mla({config, kernel}, problem, outputs, stream, multiprocessors);
      });
}

}  // namespace

void mla_decode(const MlaProblem& problem, const AttentionOutputs& outputs,
                const Execution& execution) {
  enqueue(problem.q.device, execution, [&](runtime::Stream& stream) {
    const runtime::Gpu& gpu = stream.gpu();
    const auto ranking = plan::rank_mla(problem, target_of(gpu), execution.settings);
    if (outputs.out.size() == 0) return;
    require_writable("out", outputs.out);
    launch_mla(first_proven(stream, ranking, check_mla), problem, outputs, stream,
               gpu.multiprocessors());
  });
}

}  // namespace truetile::cuda
