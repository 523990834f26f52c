#include "cuda/attention_launch.hpp"

#include <algorithm>
#include <utility>

#include "core/schedule.hpp"
#include "cuda/registry.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

using std::int64_t;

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
  companion(stream, plan::Helper::schedule_packed)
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

void require_aligned(const char* name, const std::optional<TensorView>& contiguous) {
  if (contiguous && reinterpret_cast<std::uintptr_t>(contiguous->data) % 8 != 0)
    fail(name, " has address ", contiguous->data, "; on a GPU a multiple of 8 is accepted");
}

kernels::TensorMap map_of(const AttentionProblem& problem, const TensorView& tensor, int box_rows,
                          int box_columns) {
  return runtime::tensor_map(tensor, problem.packed.has_value(), box_rows, box_columns);
}

kernels::sm90::Output output_of(const AttentionProblem& problem, const TensorView& tensor,
                                int box_columns) {
  return {map_of(problem, tensor, kernels::kWarpRows, box_columns), rows_of(problem, tensor)};
}

Grid schedule(const AttentionProblem& problem, plan::TileShape tile, int64_t heads,
              plan::Resources resources, runtime::Stream& stream, kernels::u32* counter) {
  const plan::Division division = plan::divide(problem, tile, heads, resources);
  const int64_t clusters = tile.persistent
                               ? std::min<int64_t>(division.most_tiles, division.tiling.clusters)
                               : division.most_tiles;
  Grid grid = {{division.order, division.band},
               static_cast<unsigned>(clusters * tile.cluster_size)};
  if (division.most_tiles > clusters)
    grid.schedule.counter = counter != nullptr ? counter : stream.counters();
  grid.schedule.part_steps = part_steps(stream);
  if (problem.packed) {
    schedule_packed(*problem.packed, problem.reach, tile.rows_are_keys, division, stream,
                    grid.schedule);
  }
  return grid;
}

}  // namespace truetile::cuda
