// Which biases Hopper's kernels take, and how they get a layout that those can load.
#include <cstdlib>

#include "base/checks.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu {
namespace {

using kernels::BiasForm;
using kernels::BiasTable;

// As (batch, queries, heads, keys).
TensorView view_of(const BiasTable& table, const AttentionShape& shape) {
  return {const_cast<void*>(table.data),  // NOLINT(cppcoreguidelines-pro-type-const-cast)
          dtype_of(table.element),
          {},
          4,
          {shape.batch, shape.queries, shape.heads, shape.keys},
          {table.batch_stride, table.query_stride, table.head_stride, table.key_stride}};
}

// Without the first three axes, where they are broadcast.
TensorView own_part(TensorView view) {
  for (int axis = 0; axis < 3; ++axis) {
    if (view.strides[axis] == 0) view.shape[axis] = 1;
  }
  return view;
}

// Whether a copy would take more memory than the bias spans.
bool repeats_elements(const TensorView& view) {
  int64_t span = 1;
  for (int axis = 0; axis < 4; ++axis)
    span += std::abs(view.strides[axis]) * (view.shape[axis] - 1);
  return span < view.size();
}

// `own` has the sizes of the first three axes. A row of the copy has the keys of `padded`.
BiasTable staged(const BiasTable& source, const TensorView& own, kernels::Range keys,
                 kernels::Range padded, DType dtype, Launches& launches) {
  const TensorView copy =
      launches.scratch(dtype, {own.shape[0], own.shape[1], own.shape[2], padded.size()});
  const kernels::StageBiasParams params = {
      .source = source,
      .result = {launches.records()
                     ? source.data
                     : static_cast<char*>(copy.data) - int64_t{padded.begin} * size_of(dtype),
                 ops::broadcast_stride(copy, 0), ops::broadcast_stride(copy, 2),
                 ops::broadcast_stride(copy, 1), 1, element_of(dtype)},
      .keys = keys,
      .first_key = padded.begin,
      .row_chunks = padded.size() / kernels::kChunkColumns,
      .heads = static_cast<int>(own.shape[2]),
      .queries = static_cast<int>(own.shape[1]),
      .chunks = copy.size() / kernels::kChunkColumns};
  launches.launch(
      kStageBias,
      {ceil_div<int64_t>(params.chunks, kernels::kStageBiasThreads), Start::after_previous}, params,
      "copies a bias into a layout that TMA can read");
  return params.result;
}

}  // namespace

const AuxiliaryKernel kStageBias({"stage_bias", "attention/stage_bias.cuh", "StageBias",
                                  "StageBiasParams", kernels::kStageBiasThreads});

// A bias is divided by the scale, which must leave it in range.
std::optional<BiasForm> bias_form(const AttentionProblem& problem) {
  if (!problem.masking || !problem.has_bias()) return BiasForm::none;
  const AttentionShape& shape = problem.shape;
  const kernels::Masking& masking = *problem.masking;
  const bool relative = masking.has_bias(kernels::kRelativeBias);
  if (problem.softcap > 0 || problem.slopes.data != nullptr || problem.scale < 0x1p-20F ||
      problem.scale > 0x1p20F || relative == masking.has_bias(kernels::kDenseBias) ||
      shape.queries == 0 || shape.keys == 0)
    return {};
  if (relative) return BiasForm::relative;
  const TensorView view = view_of(masking.biases[kernels::kDenseBias], shape);
  if (!runtime::tma_can_address(view) && repeats_elements(own_part(view))) return {};
  return BiasForm::dense;
}

AttentionProblem with_staged_bias(AttentionProblem problem, Launches& launches) {
  const int queries = problem.band.queries;
  const int keys = problem.band.keys;
  if (!problem.masking || !problem.has_bias()) return problem;
  auto& [dense, relative] = problem.masking->biases;
  if (relative.data != nullptr) {
    const TensorView own = {.shape = {1, 1, relative.head_stride == 0 ? 1 : problem.shape.heads}};
    relative = staged(relative, own, {1 - queries, keys},
                      {-round_up(queries, kernels::kMaskSide), round_up(keys, kernels::kMaskSide)},
                      DType::float32, launches);
    relative.query_stride = -1;
  } else if (const TensorView view = view_of(dense, problem.shape);
             !runtime::tma_can_address(view)) {
    dense = staged(dense, own_part(view), {0, keys}, {0, round_up(keys, kernels::kChunkColumns)},
                   view.dtype, launches);
  }
  return problem;
}

kernels::sm90::BiasSource bias_source(const AttentionProblem& problem, int queries,
                                      const Launches& launches) {
  constexpr int kPanelBytes = 128;
  kernels::sm90::BiasSource source = {.to_score = 1 / problem.scale};
  if (problem.masking && problem.masking->has_bias(kernels::kDenseBias)) {
    const BiasTable& dense = problem.masking->biases[kernels::kDenseBias];
    const TensorView view = view_of(dense, problem.shape);
    source.map = launches.tensor_map(view, false, queries, kPanelBytes / size_of(view.dtype));
    if (dense.batch_stride == 0 && dense.query_stride != 0)
      source.sharers = static_cast<kernels::u32>(problem.shape.batch);
  }
  return source;
}

}  // namespace truetile::gpu
