#include "cuda/paged_launch.hpp"

#include <algorithm>

#include "cuda/gather.hpp"
#include "cuda/registry.hpp"

namespace truetile::cuda {
namespace {

using kernels::FastDivmod;
using kernels::PagedRequest;
using std::int64_t;

using Start = runtime::Kernel::Start;
constexpr int kMergeWarps = kernels::kMergeSplitsThreads / kernels::kWarpThreads;

// The scratch of one call, which is one allocation.
struct Workspace {
  kernels::PagedTotals* totals = nullptr;
  PagedRequest* unsorted = nullptr;
  PagedRequest* sorted = nullptr;
  kernels::MergedRow* merged = nullptr;
  float* partial_out = nullptr;
  kernels::Denominator* partial_denominators = nullptr;

  Workspace(const PagedProblem& problem, const plan::PagedDivision& division,
            runtime::Stream& stream) {
    const int64_t requests = problem.requests + kernels::kGapSequences;
    const auto for_each_part = [&](auto visit) {
      // First, so that its lines are aligned.
      visit(partial_out,
            kernels::partial_offset(kernels::round_up<int64_t>(division.partial_rows, 2),
                                    static_cast<int>(problem.attention.shape.value_dim)));
      visit(totals, 1);
      visit(unsorted, requests);
      visit(sorted, requests + kernels::kWarpThreads);
      visit(merged, division.merged_rows + kMergeWarps);
      visit(partial_denominators, division.partial_rows);
    };
    std::size_t bytes = 0;
    for_each_part([&]<class T>(T*, int64_t count) { bytes += count * sizeof(T); });
    char* next = static_cast<char*>(stream.scratch(bytes));
    for_each_part([&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(next);
      next += count * sizeof(T);
    });
  }
};

kernels::RowStrides row_strides(const PagedProblem& problem, int64_t request, int64_t token,
                                int64_t head) {
  return {problem.query_offsets ? 0 : request, token, head};
}

}  // namespace

kernels::CacheSide side_of(const TensorView& cache, const kernels::CacheFactor& scale) {
  const int size = size_of(cache.dtype);
  return {.data = static_cast<const kernels::u8*>(cache.data),
          .page_bytes = cache.strides[0] * size,
          .slot_bytes = cache.strides[1] * size,
          .head_bytes = cache.strides[2] * size,
          .row_bytes = static_cast<int>(cache.shape[3] * size),
          .scale = scale};
}

kernels::QueryRows query_rows(const PagedProblem& problem, const TensorView& q,
                              runtime::Stream& stream) {
  const TensorView rows = addressable(q, stream);
  return {static_cast<const kernels::u16*>(rows.data),
          row_strides(problem, rows.strides[0], rows.strides[1], rows.strides[2])};
}

kernels::PagedBaseParams schedule_paged(const PagedProblem& problem,
                                        const AttentionOutputs& outputs,
                                        const plan::PagedDivision& division, int piece_rows,
                                        runtime::Stream& stream) {
  const AttentionShape& shape = problem.attention.shape;
  const Workspace workspace(problem, division, stream);
  const int overhead = kernels::ceil_div(plan::kOverheadKeys, division.tile.block_keys);
  const int64_t requests = std::max<int64_t>(problem.requests, 1);
  const int teams = std::max(division.teams, 1);
  const kernels::PageTable& table = problem.table;
  const kernels::PagedHeads heads = {FastDivmod(shape.kv_heads),
                                     FastDivmod(shape.heads / shape.kv_heads)};
  kernels::SchedulePagedParams schedule = {
      .query_offsets = problem.query_offsets.value_or(kernels::IndexTable{}),
      .lengths = table.lengths,
      .requests = static_cast<int>(problem.requests),
      .queries = static_cast<int>(shape.queries),
      .most_keys = table.pages > 0 ? table.most_keys : 0,  // page 0 stands in for bad ids
      .reach = problem.attention.reach,
      .heads = heads,
      .block_keys = FastDivmod(division.tile.block_keys),
      .tile_rows = FastDivmod(division.tile.rows),
      .workers = division.workers,
      .overhead = overhead,
      .shortest_split = FastDivmod(std::max(overhead, 2)),
      .totals = workspace.totals,
      .stream_k = division.teams > 0,
      .teams = FastDivmod(teams),
      .team_size = FastDivmod(division.team_size),
      .teams_per_request = FastDivmod(std::max<int64_t>(teams / requests, 1)),
      .requests_per_team = FastDivmod(kernels::ceil_div<int64_t>(requests, teams)),
      .fixed_splits = problem.num_splits,
      .most_split_rows = division.most_split_rows,
      .unsorted = workspace.unsorted,
      .sorted = workspace.sorted};
  if (!schedule.stream_k)
    companion(stream, plan::Helper::schedule_paged).launch(stream, 1, schedule, Start::early);

  const TensorView& out = outputs.out;
  const int entry_bytes = size_of(table.ids.wide ? DType::int64 : DType::int32);
  return {.entries = static_cast<const kernels::u8*>(table.ids.data),
          .entry_strides = {table.request_stride * entry_bytes, table.ids.stride * entry_bytes},
          .wide_entries = table.ids.wide,
          .pages = static_cast<kernels::u32>(table.pages),
          .page_size = FastDivmod(table.page_size),
          .piece_rows = piece_rows,
          .part_steps = part_steps(stream),
          .out_strides = row_strides(problem, out.strides[0], out.strides[1], out.strides[2]),
          .lse_strides = row_strides(problem, shape.heads * shape.queries, 1, shape.queries),
          .results = {.out = static_cast<kernels::u16*>(out.data),
                      .lse = outputs.lse ? static_cast<float*>(outputs.lse->data) : nullptr,
                      .element = element_of(out.dtype),
                      .value_dim = static_cast<int>(shape.value_dim),
                      .sinks = problem.attention.sinks,
                      .totals = workspace.totals,
                      .partial_out = workspace.partial_out,
                      .partial_denominators = workspace.partial_denominators,
                      .merged = workspace.merged},
          .schedule = schedule};
}

void merge_splits(const kernels::PagedResults& results, const plan::PagedDivision& division,
                  runtime::Stream& stream) {
  if (division.merged_rows == 0) return;
  constexpr int64_t kBlocksPerMultiprocessor = 4;
  const int64_t most_blocks =
      kBlocksPerMultiprocessor * division.workers * division.tile.cluster_size;
  const bool narrow = division.has_many_splits;
  kernels::MergeSplitsParams params = {
      results, narrow,
      FastDivmod(kernels::ceil_div(results.value_dim, kernels::merged_columns(narrow)))};
  const auto blocks =
      kernels::ceil_div<int64_t>(division.merged_rows * params.warps_per_row.value, kMergeWarps);
  companion(stream, plan::Helper::merge_splits)
      .launch(stream, std::min(blocks, most_blocks), params, Start::early);
}

}  // namespace truetile::cuda
