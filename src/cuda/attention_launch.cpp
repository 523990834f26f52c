#include "cuda/attention_launch.hpp"

#include <algorithm>
#include <utility>

#include "common/schedule_packed.hpp"
#include "cuda/registry.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

using std::int64_t;

// The address may lie outside every allocation, so it is no pointer's arithmetic.
void* moved_back(void* address, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) - bytes);
}

TensorView as_addressed(const AttentionProblem& problem, TensorView tensor) {
  if (!problem.packed) return tensor;
  const int64_t rows = tensor.shape[1];
  if (rows == 1) tensor.strides[1] = tensor.shape[3];  // it could be anything, and now it counts
  tensor.data = moved_back(tensor.data, rows * tensor.strides[1] * size_of(tensor.dtype));
  tensor.shape[0] = rows + 1;
  tensor.strides[0] = tensor.strides[1];
  return tensor;
}

void schedule_packed(const PackedSequences& packed, kernels::Reach reach, bool transposed,
                     const plan::Division& division, runtime::Stream& stream,
                     kernels::Schedule& schedule) {
  const std::size_t sequences = packed.count + kernels::kGapSequences;
  auto* const table = static_cast<kernels::Sequence*>(
      stream.scratch(sequences * sizeof(kernels::Sequence) + sizeof(kernels::PackedSchedule)));
  kernels::SchedulePackedParams params = {
      .row_offsets = transposed ? packed.key_offsets : packed.query_offsets,
      .column_offsets = transposed ? packed.query_offsets : packed.key_offsets,
      .count = static_cast<int>(packed.count),
      .total_rows = division.band.queries,
      .total_columns = division.band.keys,
      .reach = reach,
      .transposed = transposed,
      .tiling = division.tiling,
      .schedule = reinterpret_cast<kernels::PackedSchedule*>(table + sequences),
      .sequences = table};
  companion(stream.gpu(), plan::Helper::schedule_packed)
      .launch(stream, 1, params, runtime::Kernel::Start::early);
  schedule.packed = params.schedule;
  schedule.sequences = params.sequences;
}

}  // namespace

plan::Resources resources_of(const runtime::Gpu& gpu) {
  return {gpu.multiprocessors(), gpu.l2_bytes()};
}

void require_writable(const char* name, const TensorView& result) {
  if (result.size() > 0 && !runtime::tma_can_address(result)) {
    fail(name, " has address ", result.data, " and strides ", strides_of(result),
         "; on a GPU its last stride must be 1 and its rows must start on 16-byte boundaries");
  }
}

kernels::TensorMap map_of(const AttentionProblem& problem, const TensorView& tensor, int box_rows,
                          int box_columns) {
  return runtime::tensor_map(as_addressed(problem, tensor), box_rows, box_columns);
}

kernels::sm90::Output output_of(const AttentionProblem& problem, const TensorView& tensor,
                                int box_columns) {
  const TensorView view = as_addressed(problem, tensor);
  return {.map = runtime::tensor_map(view, kernels::kWarpRows, box_columns),
          .data = static_cast<kernels::u16*>(view.data),
          .batch_stride = view.strides[0],
          .row_stride = view.strides[1],
          .head_stride = view.strides[2],
          .columns = static_cast<int>(view.shape[3])};
}

kernels::RowTable row_table(const AttentionProblem& problem, float* contiguous) {
  const int64_t rows = problem.shape.queries;
  if (!problem.packed) return {contiguous, problem.shape.heads * rows, rows};
  return {static_cast<float*>(moved_back(contiguous, rows * size_of(DType::float32))), 1, rows};
}

Grid schedule(const AttentionProblem& problem, plan::TileShape tile, int64_t heads,
              plan::Resources resources, runtime::Stream& stream, int counter) {
  const plan::Division division = plan::divide(problem, tile, heads, resources);
  const int64_t clusters = std::min<int64_t>(division.most_tiles, division.tiling.clusters);
  Grid grid = {{division.order, division.band},
               static_cast<unsigned>(clusters * tile.cluster_blocks)};
  if (division.most_tiles > clusters) grid.schedule.counter = stream.counters() + counter;
  if (problem.packed) {
    schedule_packed(*problem.packed, problem.reach, tile.rows_are_keys, division, stream,
                    grid.schedule);
  }
  return grid;
}

}  // namespace truetile::cuda
