#include "ops/paged/plan.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "dispatch/copies.hpp"

namespace truetile::gpu {
namespace {

using kernels::FastDivmod;
using kernels::PagedRequest;

constexpr int kOverheadKeys = 128;             // that take as long as starting a work tile
constexpr int64_t kMostStreamKRequests = 256;  // beyond, the scheduler is level and starts sooner
constexpr int64_t kMostStreamKBlocks = 1 << 30;
constexpr int64_t kMostPartialRows = 1 << 30;  // so that the merge can count its warps
constexpr int kMergeWarps = kernels::kMergeSplitsThreads / kernels::kWarpThreads;

const AuxiliaryKernel kSchedulePaged({"schedule_paged", "paged/schedule.cuh", "SchedulePaged",
                                      "SchedulePagedParams", kernels::kScheduleThreads});
const AuxiliaryKernel kMergeSplits({"merge_splits", "paged/merge_splits.cuh", "MergeSplits",
                                    "MergeSplitsParams", kernels::kMergeSplitsThreads});
const AuxiliaryKernel kAppendKv({"append_kv", "paged/cache_write.cuh", "AppendKv", "AppendParams",
                                 kernels::kAppendThreads, check_on_gpu<check_append, append_kv>});

// The scratch of one call, which is one allocation.
struct Workspace {
  kernels::PagedTotals* totals = nullptr;
  PagedRequest* unsorted = nullptr;
  PagedRequest* sorted = nullptr;
  kernels::MergedRow* merged = nullptr;
  float* partial_out = nullptr;
  kernels::Denominator* partial_denominators = nullptr;

  Workspace(const PagedProblem& problem, const PagedDivision& division, Launches& launches) {
    const int64_t requests = problem.requests + kernels::kGapSequences;
    const auto for_each_part = [&](auto visit) {
      // First, so that its lines are aligned.
      visit(partial_out,
            kernels::partial_offset(round_up<int64_t>(division.partial_rows, 2),
                                    static_cast<int>(problem.attention.shape.value_dim)));
      visit(totals, 1);
      visit(unsorted, requests);
      visit(sorted, requests + kernels::kWarpThreads);
      visit(merged, division.merged_rows + kMergeWarps);
      visit(partial_denominators, division.partial_rows);
    };
    std::size_t bytes = 0;
    for_each_part([&]<class T>(T*, int64_t count) { bytes += count * sizeof(T); });
    char* next = static_cast<char*>(launches.scratch(bytes));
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

PagedDivision divide_paged(const PagedProblem& problem, kernels::PagedTile tile, int decode_rows,
                           bool bound_by_memory, int ctas) {
  const AttentionShape& shape = problem.attention.shape;
  const int64_t all_rows = shape.batch * shape.queries * shape.heads;
  const int64_t rows = shape.queries * shape.heads / shape.kv_heads;
  const int64_t tile_rows = std::min<int64_t>(tile.rows, rows);
  const int workers = std::max(ctas / tile.cluster_size, 1);
  PagedDivision division = {
      .tile = tile, .most_split_rows = decode_rows, .workers = workers, .team_size = 1};

  if (problem.num_splits > 0) {
    const int64_t split = problem.requests * shape.kv_heads * std::min<int64_t>(decode_rows, rows);
    const int64_t blocks = ceil_div<int64_t>(shape.keys, tile.block_keys);
    const int64_t splits = std::min<int64_t>(problem.num_splits, blocks);
    division.merged_rows = splits <= 1 ? 0 : std::min(all_rows, split);
    division.partial_rows = division.merged_rows * splits;
    if (division.partial_rows > kMostPartialRows) {
      fail("num_splits is ", problem.num_splits, ", which makes ", division.partial_rows,
           " partial rows; up to 2^30 are accepted");
    }
    return division;
  }

  const int64_t team_size =
      std::max<int64_t>(ceil_div<int64_t>(rows, tile.rows) * shape.kv_heads, 1);
  const int64_t teams = workers / team_size;
  const bool few_idle = workers % team_size <= workers / 16;
  const bool countable =
      problem.requests * (shape.keys + 2 * kOverheadKeys) / tile.block_keys < kMostStreamKBlocks;
  int waves = kernels::kMostWavesOfSplits;
  if (!problem.query_offsets && rows <= decode_rows && few_idle && countable &&
      problem.requests <= (bound_by_memory ? teams : kMostStreamKRequests)) {
    division.teams = static_cast<int>(teams);
    division.has_many_splits = teams > problem.requests * kernels::kSplitsMergedAtOnce;
    division.team_size = static_cast<int>(team_size);
    division.workers = division.teams * division.team_size;
    waves = 2;
  }
  division.partial_rows = tile_rows * waves * division.workers;
  division.merged_rows = std::min(all_rows, division.partial_rows / 2);
  return division;
}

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
                              Launches& launches) {
  const TensorView rows = addressable(q, launches);
  return {static_cast<const kernels::u16*>(rows.data),
          row_strides(problem, rows.strides[0], rows.strides[1], rows.strides[2])};
}

kernels::PagedBaseParams schedule_paged(const PagedProblem& problem,
                                        const AttentionOutputs& outputs,
                                        const PagedDivision& division, int piece_rows,
                                        Launches& launches) {
  const AttentionShape& shape = problem.attention.shape;
  const Workspace workspace(problem, division, launches);
  const int overhead = ceil_div(kOverheadKeys, division.tile.block_keys);
  const int64_t requests = std::max<int64_t>(problem.requests, 1);
  const int teams = std::max(division.teams, 1);
  const kernels::PageTable& table = problem.table;
  const kernels::PagedHeads heads = {FastDivmod(shape.kv_heads),
                                     FastDivmod(shape.heads / shape.kv_heads)};
  const kernels::SchedulePagedParams schedule = {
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
      .requests_per_team = FastDivmod(ceil_div<int64_t>(requests, teams)),
      .fixed_splits = problem.num_splits,
      .most_split_rows = division.most_split_rows,
      .unsorted = workspace.unsorted,
      .sorted = workspace.sorted};
  if (!schedule.stream_k)
    launches.launch(kSchedulePaged, {}, schedule, "divides the work, from the lengths");

  const TensorView& out = outputs.out;
  const int entry_bytes = size_of(table.ids.wide ? DType::int64 : DType::int32);
  return {.entries = static_cast<const kernels::u8*>(table.ids.data),
          .entry_strides = {table.request_stride * entry_bytes, table.ids.stride * entry_bytes},
          .wide_entries = table.ids.wide,
          .pages = static_cast<kernels::u32>(table.pages),
          .page_size = FastDivmod(table.page_size),
          .piece_rows = piece_rows,
          .part_steps = launches.part_steps(),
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

kernels::PagedParams paged_params(const PagedProblem& problem, const AttentionOutputs& outputs,
                                  const PagedDivision& division, int piece_rows, bool biased,
                                  Launches& launches) {
  const kernels::QueryRows q = query_rows(problem, problem.q, launches);
  return {schedule_paged(problem, outputs, division, piece_rows, launches),
          side_of(problem.k, problem.k_scale),
          side_of(problem.v, problem.v_scale),
          q,
          static_cast<int>(problem.attention.shape.head_dim),
          score_params(problem.attention, biased)};
}

void merge_splits(const kernels::PagedResults& results, const PagedDivision& division,
                  Launches& launches) {
  if (division.merged_rows == 0) return;
  constexpr int64_t kCtasPerSm = 4;
  const int64_t most_ctas = kCtasPerSm * division.workers * division.tile.cluster_size;
  const bool narrow = division.has_many_splits;
  const kernels::MergeSplitsParams params = {
      results, narrow, FastDivmod(ceil_div(results.value_dim, kernels::merged_columns(narrow)))};
  const auto ctas =
      ceil_div<int64_t>(division.merged_rows * params.warps_per_row.value, kMergeWarps);
  launches.launch(kMergeSplits, {std::min(ctas, most_ctas)}, params,
                  "combines the parts of split requests");
}

kernels::AppendedSide appended_side(const AppendedRows& part) {
  const auto& [rows, cache, scale] = part;
  const auto bytes = [](const TensorView& tensor, int axis) {
    return tensor.strides[axis] * size_of(tensor.dtype);
  };
  return {.rows = static_cast<const char*>(rows.data),
          .row_strides = {bytes(rows, 1), bytes(rows, 2), bytes(rows, 3)},
          .format = {element_of(rows.dtype), runtime::tma_can_address(rows)},
          .cache = static_cast<char*>(cache.data),
          .cache_strides = {bytes(cache, 0), bytes(cache, 1), bytes(cache, 2)},
          .cache_element = cache.dtype == DType::float8_e4m3fn ? kernels::Element::float8_e4m3
                                                               : element_of(cache.dtype),
          .row_chunks = kernels::FastDivmod(rows.shape[3] / kernels::kChunkColumns),
          .scale = scale};
}

std::string PagedKernel::check_as(const PagedVariant& variant, Launches& launches) const {
  return check_paged(on_gpu(launches), variant,
                     [&](const PagedProblem& problem, const AttentionOutputs& outputs, int sms) {
                       launch(problem, outputs, divide(problem, sms), launches);
                     });
}

const PagedKernel* choose_paged(const PagedProblem& problem, const AttentionOutputs& outputs,
                                Launches& launches) {
  require_16_bits(problem.attention);
  const auto ranking = launches.rank<PagedKernel>(problem, sm90::rank_paged, sm80::rank_paged);
  require_writable("out", outputs.out);
  if (outputs.out.size() > 0) return &launches.choose(ranking);
  launches.skip(ranking);
  return nullptr;
}

void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs,
                     Launches& launches) {
  if (const PagedKernel* const kernel = choose_paged(problem, outputs, launches))
    kernel->launch(problem, outputs, kernel->divide(problem, launches.sms()), launches);
}

void append_kv(const AppendProblem& problem, Launches& launches) {
  if (problem.k.cache.dtype == DType::float32) {
    fail<Unsupported>(
        "k_cache has dtype float32; on a GPU float16, bfloat16 and float8_e4m3fn are accepted");
  }
  if (problem.k.rows.size() == 0) return;
  constexpr int kCtasPerSm = 16;
  kernels::AppendParams params = {.k = appended_side(problem.k),
                                  .v = appended_side(problem.v),
                                  .slots = problem.slots,
                                  .pool_slots = problem.pages() * problem.page_size(),
                                  .page_size = problem.page_size(),
                                  .kv_heads = static_cast<int>(problem.k.rows.shape[2])};
  const int tokens = static_cast<int>(problem.tokens());
  for (int first = 0; first < tokens; first += kernels::kMostAppendedTokens) {
    params.tokens = {first, std::min(first + kernels::kMostAppendedTokens, tokens)};
    const int ctas = std::min(params.tokens.size(), kCtasPerSm * launches.sms());
    launches.launch(kAppendKv, {ctas}, params);
  }
}

void list_paged_auxiliary(KernelList& list) { list.add(kGather, kSchedulePaged, kMergeSplits); }

void list_paged_attention(KernelList& list) {
  sm90::list_paged(list);
  sm80::list_paged(list);
  list_paged_auxiliary(list);
}

void list_append_kv(KernelList& list) { list.add(kAppendKv); }

}  // namespace truetile::gpu
