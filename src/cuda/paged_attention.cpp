#include "cuda/paged_attention.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/text.hpp"
#include "cuda/attention_launch.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/gather.hpp"
#include "cuda/paged_trial.hpp"
#include "cuda/registry.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

using kernels::PagedRequest;
using kernels::RowStrides;
using plan::PagedConfig;
using std::int64_t;

constexpr auto kEarly = runtime::Kernel::Start::early;
constexpr int kMergeWarps = kernels::kMergeSplitsThreads / kernels::kWarpThreads;

// A decode's last piece is loaded whole, so larger ones would waste bandwidth.
constexpr int kMostPieceRows = 64;

// The scratch of one call, which is one allocation.
struct Workspace {
  kernels::PagedTotals* totals = nullptr;
  PagedRequest* unsorted = nullptr;
  PagedRequest* sorted = nullptr;
  kernels::MergedRow* merged = nullptr;
  float* partial_out = nullptr;
  kernels::Weight* partial_weights = nullptr;

  Workspace(const PagedProblem& problem, plan::SplitRows rows, runtime::Stream& stream) {
    const int64_t requests = problem.requests + kernels::kGapSequences;
    const auto for_each_part = [&](auto visit) {
      visit(totals, 1);
      visit(unsorted, requests);
      visit(sorted, requests + kernels::kWarpThreads);
      visit(merged, rows.merged + kMergeWarps);
      visit(partial_out, rows.partial * problem.attention.shape.value_dim);
      visit(partial_weights, rows.partial);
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

kernels::sm90::CacheSide side_of(const TensorView& cache, const kernels::CacheFactor& scale,
                                 int tile_columns, int piece_rows) {
  const int size = size_of(cache.dtype);
  kernels::sm90::CacheSide side = {.data = static_cast<const kernels::u8*>(cache.data),
                                   .page_bytes = cache.strides[0] * size,
                                   .slot_bytes = cache.strides[1] * size,
                                   .head_bytes = cache.strides[2] * size,
                                   .row_bytes = static_cast<int>(cache.shape[3] * size),
                                   .scale = scale};
  if (piece_rows >= kernels::sm90::kFewestTmaRows) {
    const int panel_bytes = kernels::panel_columns(tile_columns * size / kernels::kElementBytes) *
                            kernels::kElementBytes;
    // A row's panels are asked for far apart in time, and memory is faster with both at once.
    const bool in_pairs_of_lines = (reinterpret_cast<std::intptr_t>(side.data) | side.page_bytes |
                                    side.slot_bytes | side.head_bytes | side.row_bytes) %
                                       256 ==
                                   0;
    side.map = runtime::tensor_map(cache, false, piece_rows, panel_bytes / size, in_pairs_of_lines);
  }
  return side;
}

int piece_rows_of(const PagedProblem& problem, int block_keys) {
  const bool mappable = problem.table.pages > 0 && runtime::tma_can_address(problem.k) &&
                        runtime::tma_can_address(problem.v);
  return mappable ? std::gcd(std::gcd(block_keys, kMostPieceRows), problem.table.page_size) : 1;
}

void launch(const Proven<PagedConfig>& attention, const PagedProblem& problem,
            const AttentionOutputs& outputs, runtime::Stream& stream, int multiprocessors) {
  const plan::ForwardConfig& tile = attention.config.forward;
  const AttentionShape& shape = problem.attention.shape;
  const plan::SplitRows split_rows = plan::most_split_rows(problem, multiprocessors);
  if (split_rows.partial > std::numeric_limits<int>::max()) {
    fail("num_splits is ", problem.num_splits, ", which makes ", split_rows.partial,
         " partial rows; up to 2^31 - 1 are accepted");
  }
  const TensorView q = addressable(problem.q, stream);
  const Workspace workspace(problem, split_rows, stream);
  const kernels::PagedHeads heads = {kernels::Divisor(shape.kv_heads),
                                     kernels::Divisor(shape.heads / shape.kv_heads)};

  kernels::SchedulePagedParams schedule = {
      .query_offsets = problem.query_offsets.value_or(kernels::IndexTable{}),
      .lengths = problem.table.lengths,
      .requests = static_cast<int>(problem.requests),
      .queries = static_cast<int>(shape.queries),
      .most_keys = problem.table.most_keys,
      .reach = problem.attention.reach,
      .heads = heads,
      .block_keys = kernels::Divisor(tile.block_keys),
      .multiprocessors = multiprocessors,
      .fixed_splits = problem.num_splits,
      .totals = workspace.totals,
      .unsorted = workspace.unsorted,
      .sorted = workspace.sorted};
  companion(stream.gpu(), plan::Helper::schedule_paged).launch(stream, 1, schedule, kEarly);

  const auto strides = [&](int64_t request, int64_t token, int64_t head) {
    return RowStrides{problem.query_offsets ? 0 : request, token, head};
  };
  const TensorView& out = outputs.out;
  const kernels::PageTable& table = problem.table;
  const int entry_bytes = size_of(table.ids.wide ? DType::int64 : DType::int32);
  const int piece_rows = piece_rows_of(problem, tile.block_keys);
  kernels::sm90::PagedParams params = {
      .k = side_of(problem.k, problem.k_scale, tile.head_dim, piece_rows),
      .v = side_of(problem.v, problem.v_scale, tile.value_dim, piece_rows),
      .entries = static_cast<const kernels::u8*>(table.ids.data),
      .entry_strides = {table.request_stride * entry_bytes, table.ids.stride * entry_bytes},
      .wide_entries = table.ids.wide,
      .pages = static_cast<kernels::u32>(table.pages),
      .page_size = kernels::Divisor(problem.table.page_size),
      .piece_rows = piece_rows,
      .q = static_cast<const kernels::u16*>(q.data),
      .head_dim = static_cast<int>(shape.head_dim),
      .q_strides = strides(q.strides[0], q.strides[1], q.strides[2]),
      .out_strides = strides(out.strides[0], out.strides[1], out.strides[2]),
      .lse_strides = strides(shape.heads * shape.queries, 1, shape.queries),
      .results = {.out = static_cast<kernels::u16*>(out.data),
                  .lse = outputs.lse ? static_cast<float*>(outputs.lse->data) : nullptr,
                  .element = tile.element,
                  .value_dim = static_cast<int>(shape.value_dim),
                  .sinks = problem.attention.sinks,
                  .totals = workspace.totals,
                  .partial_out = workspace.partial_out,
                  .partial_weights = workspace.partial_weights,
                  .merged = workspace.merged},
      .scores = plan::score_params(problem.attention, tile.alibi),
      .heads = heads,
      .requests = workspace.sorted};
  attention.kernel.launch(stream, multiprocessors, params, kEarly);

  if (split_rows.merged == 0) return;
  constexpr int64_t kMergeBlocksPerMultiprocessor = 4;
  const int64_t blocks = std::min(kernels::ceil_div<int64_t>(split_rows.merged, kMergeWarps),
                                  kMergeBlocksPerMultiprocessor * multiprocessors);
  companion(stream.gpu(), plan::Helper::merge_splits)
      .launch(stream, blocks, params.results, kEarly);
}

std::string self_check(const PagedConfig& config, const runtime::Kernel& kernel,
                       runtime::Stream& stream) {
  const plan::ForwardConfig& tile = config.forward;
  return try_paged(
      on_gpu(stream),
      {dtype_of(tile.element), config.fp8(), tile.head_dim, tile.value_dim, tile.alibi},
      [&](const PagedProblem& problem, const AttentionOutputs& outputs) {
        launch({config, kernel}, problem, outputs, stream, kTrialResources.multiprocessors);
      });
}

}  // namespace

void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs,
                     const Execution& execution) {
  enqueue(problem.q.device, execution, [&](runtime::Stream& stream) {
    const runtime::Gpu& gpu = stream.gpu();
    const auto ranking = plan::rank_paged(problem, target_of(gpu), execution.settings);
    if (outputs.out.size() == 0) return;
    require_writable("out", outputs.out);
    launch(first_proven(gpu, ranking, self_check), problem, outputs, stream, gpu.multiprocessors());
  });
}

}  // namespace truetile::cuda
