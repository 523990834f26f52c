#include "cuda/backward_helpers.hpp"

#include <limits>

#include "attention/params.hpp"
#include "base/checked.hpp"
#include "cuda/registry.hpp"

namespace truetile::cuda {
namespace {

using kernels::Rows;
using kernels::u16;
using plan::Helper;
using std::int64_t;

template <class T>
Rows<T> as_rows(const TensorView& tensor) {
  return {static_cast<T*>(tensor.data), tensor.strides[0], tensor.strides[1], tensor.strides[2]};
}

// One thread for every few columns of each row of `tensor`.
template <class Params>
void launch_over(const TensorView& tensor, Helper helper, Params params, runtime::Stream& stream) {
  params.grid = {.rows = static_cast<int>(tensor.shape[1]),
                 .heads = static_cast<kernels::u32>(tensor.shape[2]),
                 .columns = static_cast<int>(tensor.shape[3]),
                 .element = element_of(tensor.dtype)};
  const int64_t blocks = tensor.shape[0] * tensor.shape[2] * params.grid.ctas_per_head();
  if (blocks > std::numeric_limits<int>::max()) {
    fail<Unsupported>("a gradient has shape ", shape_of(tensor),
                      "; a GPU call takes fewer than 2^31 tiles");
  }
  companion(stream, helper).launch(stream, blocks, params, runtime::Kernel::Start::early);
}

}  // namespace

Statistics::Statistics(int64_t queries, runtime::Stream& stream) {
  if (queries == 0) return;
  rows = static_cast<kernels::Statistic*>(stream.scratch((queries + 1) * sizeof(*rows)));
  counter = reinterpret_cast<kernels::u32*>(rows + queries);
}

void prepare(const AttentionBackward& tensors, Statistics statistics,
             const std::optional<TensorView>& query_sums, runtime::Stream& stream) {
  if (statistics.rows == nullptr) return;
  kernels::PrepareParams params = {.dout = as_rows<const u16>(tensors.dout),
                                   .lse = static_cast<const float*>(tensors.lse.data),
                                   .statistics = statistics.rows,
                                   .counter = statistics.counter};
  if (tensors.out.dtype == DType::float32) {
    params.float_out = as_rows<const float>(tensors.out);
  } else {
    params.out = as_rows<const u16>(tensors.out);
  }
  if (tensors.residual)
    params.residual = as_rows<const kernels::u8>(residual_rows(*tensors.residual));
  if (tensors.dlse) {
    params.dlse = as_rows<const float>(*tensors.dlse);
    std::swap(params.dlse.row_stride, params.dlse.head_stride);
  }
  if (query_sums) {
    params.query_sums = as_rows<float>(*query_sums);
    params.sum_columns = static_cast<int>(query_sums->shape[3]);
  }
  launch_over(tensors.dout, Helper::backward_prepare, params, stream);
}

void round_sums(const TensorView& sums, bool in_quads, float scale, const TensorView& result,
                runtime::Stream& stream) {
  const kernels::RoundSumsParams params = {.sums = as_rows<const float>(sums),
                                           .result = as_rows<u16>(result),
                                           .scale = scale,
                                           .in_quads = in_quads};
  launch_over(result, Helper::round_sums, params, stream);
}

void add_parts(const TensorView& parts, const TensorView& result, runtime::Stream& stream) {
  const kernels::AddPartsParams params = {
      .parts = as_rows<const u16>(parts),
      .result = as_rows<u16>(result),
      .count = static_cast<int>(parts.shape[2] / result.shape[2])};
  launch_over(result, Helper::add_parts, params, stream);
}

void sink_gradient(const AttentionProblem& problem, Statistics statistics, const TensorView& result,
                   runtime::Stream& stream) {
  kernels::SinkGradientParams params = {.sinks = problem.sinks,
                                        .statistics = statistics.rows,
                                        .result = static_cast<float*>(result.data),
                                        .batch = problem.shape.batch,
                                        .rows = static_cast<int>(problem.shape.queries)};
  companion(stream, Helper::sink_gradient)
      .launch(stream, problem.shape.heads, params, runtime::Kernel::Start::early);
}

}  // namespace truetile::cuda
