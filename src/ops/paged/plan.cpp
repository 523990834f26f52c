#include "ops/paged/plan.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "dispatch/copies.hpp"

namespace truetile::gpu {
namespace {

using kernels::FastDivmod;
using kernels::PagedRequest;

constexpr int kOverheadKeys = 128;             // that take as long as starting a work tile
constexpr int64_t kMostStreamKRequests = 256;  // beyond, the scheduler is level and starts sooner
constexpr int64_t kMostStreamKBlocks = 1 << 30;
constexpr int64_t kMostKeysOfLevelTeams = 8192;  // beyond, slow SMs cost more than the scheduler
constexpr int64_t kMostRaggedPartialFloats = 1 << 24;
constexpr int64_t kMostDecodeQueries = 8;      // as in speculation
constexpr int64_t kMostPartialRows = 1 << 30;  // so that the merge can count its warps
constexpr int kMergeCtasPerSm = 4;  // which must all fit at once: a second wave doubles its time
constexpr int kMergeWarps = kernels::kMergeSplitsThreads / kernels::kWarpThreads;

const AuxiliaryKernel kSchedulePaged({"schedule_paged", "paged/schedule.cuh", "SchedulePaged",
                                      "SchedulePagedParams", kernels::kScheduleThreads});
const AuxiliaryKernel kMergeSplits({"merge_splits", "paged/merge_splits.cuh", "MergeSplits",
                                    "MergeSplitsParams", kernels::kMergeSplitsThreads, nullptr,
                                    dispatch::kPortable, kMergeCtasPerSm});
const AuxiliaryKernel kAppendKv({"append_kv", "paged/cache_write.cuh", "AppendKv", "AppendParams",
                                 kernels::kAppendThreads, check_on_gpu<check_append, append_kv>,
                                 dispatch::kPortable, kernels::kAppendCtasPerSm});

// The scratch of one call, which is one allocation.
struct Workspace {
  kernels::PagedTotals* totals = nullptr;
  PagedRequest* unsorted = nullptr;
  PagedRequest* sorted = nullptr;
  kernels::MergedRow* merged = nullptr;
  float* partial_out = nullptr;
  kernels::Denominator* partial_denominators = nullptr;

  void for_each_part(const PagedProblem& problem, const PagedDivision& division, auto visit) {
    const int64_t requests = problem.requests + kernels::kGapSequences;
    // First, so that its lines are aligned.
    visit(partial_out,
          kernels::partial_offset(round_up<int64_t>(division.partial_rows, 2),
                                  static_cast<int>(problem.attention.shape.value_dim)));
    visit(totals, 1);
    visit(unsorted, requests);
    visit(sorted, requests + kernels::kWarpThreads);
    visit(merged, division.merged_rows + kMergeWarps);
    visit(partial_denominators, division.partial_rows);
  }

  Workspace() = default;

  Workspace(const PagedProblem& problem, const PagedDivision& division, Launches& launches) {
    if (division.never_splits) return;
    char* next = static_cast<char*>(division.workspace != nullptr
                                        ? division.workspace
                                        : launches.scratch(workspace_bytes(problem, division)));
    for_each_part(problem, division, [&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(next);
      next += count * sizeof(T);
    });
  }
};

kernels::RowStrides row_strides(const PagedProblem& problem, int64_t request, int64_t token,
                                int64_t head) {
  return {problem.query_offsets ? 0 : request, token, head};
}

// Of one request for one KV head, or of all if they are ragged.
int64_t packed_rows(const PagedProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  return shape.queries * shape.heads / shape.kv_heads;
}

int64_t tile_rows(const PagedProblem& problem, kernels::PagedTile tile) {
  return std::min<int64_t>(tile.rows, packed_rows(problem));
}

int shortest_split(const PagedProblem& problem, kernels::PagedTile tile) {
  if (problem.num_splits > 0) return std::max(problem.split_keys / tile.block_keys, 1);
  return std::max(ceil_div(kOverheadKeys, tile.block_keys), 2);
}

void bound_fixed_splits(const PagedProblem& problem, PagedDivision& division) {
  const AttentionShape& shape = problem.attention.shape;
  const int64_t blocks = ceil_div<int64_t>(shape.keys, division.tile.block_keys);
  const int64_t splits =
      std::min<int64_t>(problem.num_splits, blocks / shortest_split(problem, division.tile));
  if (problem.split_keys > 0) {
    division.most_split_rows = static_cast<int>(std::min<int64_t>(
        division.most_split_rows, kMostDecodeQueries * shape.heads / shape.kv_heads));
    division.abreast = kernels::abreast_for(problem.num_splits);
  }
  const int64_t split = problem.requests * shape.kv_heads *
                        std::min<int64_t>(division.most_split_rows, packed_rows(problem));
  division.merged_rows =
      splits <= 1 ? 0 : std::min(shape.batch * shape.queries * shape.heads, split);
  division.partial_rows = division.merged_rows * splits;
  if (problem.key_offsets) {
    // Packed requests share the blocks, and rounding up at most doubles those of a split one.
    const int64_t all_splits = 2 * blocks / shortest_split(problem, division.tile);
    division.partial_rows = std::min(division.partial_rows, split / problem.requests * all_splits);
    division.merged_rows = std::min(division.merged_rows, division.partial_rows / 2);
  }
  if (division.partial_rows > kMostPartialRows) {
    fail("num_splits is ", problem.num_splits, ", which makes ", division.partial_rows,
         " partial rows; up to 2^30 are accepted");
  }
}

// Sets the division up for stream-K, if that suits the problem.
bool form_teams(const PagedProblem& problem, bool bound_by_memory, PagedDivision& division) {
  const AttentionShape& shape = problem.attention.shape;
  const kernels::PagedTile tile = division.tile;
  const bool ragged = problem.query_offsets.has_value();
  const int64_t requests = problem.requests;
  if (problem.key_offsets || requests == 0 || requests > kMostStreamKRequests) return false;
  if (ragged && !likely_one_tile_each(problem, tile)) return false;
  if (requests * (shape.keys + 2 * kOverheadKeys) / tile.block_keys >= kMostStreamKBlocks)
    return false;

  const int64_t tiles = ragged ? 1 : ceil_div<int64_t>(packed_rows(problem), tile.rows);
  const int64_t team_size = std::max<int64_t>(tiles * shape.kv_heads, 1);
  const int64_t teams = division.workers / team_size;
  if (teams == 0 || division.workers % team_size > division.workers / 16) return false;
  const int64_t keys = most_seen_keys(problem);
  if (bound_by_memory && requests > teams && requests * keys > teams * kMostKeysOfLevelTeams)
    return false;

  const bool level = !problem.has_lengths && round_up(requests, teams) <= requests + requests / 16;
  const bool never_splits = !problem.unrounded && (keys <= kMostShortKeys || level);
  const int64_t all_rows = shape.batch * shape.queries * shape.heads;
  if (ragged && !never_splits && all_rows * teams * shape.value_dim > kMostRaggedPartialFloats)
    return false;
  division.teams = static_cast<int>(teams);
  division.team_size = static_cast<int>(team_size);
  division.workers = division.teams * division.team_size;
  division.never_splits = never_splits;
  division.abreast = kernels::abreast_for(ceil_div(teams, requests));
  if (never_splits) return true;
  division.partial_rows =
      ragged ? all_rows * teams : tile_rows(problem, tile) * 2 * division.workers;
  division.merged_rows = ragged ? all_rows : std::min(all_rows, division.partial_rows / 2);
  return true;
}

}  // namespace

int64_t workspace_bytes(const PagedProblem& problem, const PagedDivision& division) {
  if (division.never_splits) return 0;
  int64_t bytes = 0;
  Workspace().for_each_part(
      problem, division, [&]<class T>(T*, int64_t count) { bytes += count * int64_t{sizeof(T)}; });
  return bytes;
}

int64_t most_seen_keys(const PagedProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  const int64_t queries = shape.queries / (problem.query_offsets ? problem.requests : 1);
  return std::min(shape.keys, problem.attention.reach.left + queries);
}

bool likely_one_tile_each(const PagedProblem& problem, kernels::PagedTile tile) {
  const int64_t queries = problem.attention.shape.queries;
  return packed_rows(problem) <= tile.rows ||
         (problem.query_offsets && problem.requests > 0 && queries % problem.requests == 0 &&
          queries <= problem.requests * kMostDecodeQueries &&
          packed_rows(problem) <= problem.requests * tile.rows);
}

PagedDivision divide_statically(const PagedProblem& problem, kernels::PagedTile tile, int splits) {
  const AttentionShape& shape = problem.attention.shape;
  const int64_t places = problem.requests + (problem.query_offsets ? kernels::kGapSequences : 0);
  const bool never_splits = splits == 1 && !problem.unrounded;
  const int64_t merged_rows = never_splits ? 0 : shape.batch * shape.queries * shape.heads;
  return {.tile = tile,
          .workers = static_cast<int>(places * splits * shape.kv_heads),
          .team_size = 1,
          .never_splits = never_splits,
          .static_splits = splits,
          .abreast = kernels::abreast_for(splits),
          .merged_rows = merged_rows,
          .partial_rows = merged_rows * splits};
}

void fix_splits(PagedProblem& problem, const Settings& settings) {
  if (!settings.batch_invariant || problem.num_splits > 0) return;
  constexpr int64_t kCtas = 128;  // that one long decode should keep busy
  constexpr int64_t kMost = 64;
  constexpr int kKeys = 512;
  // More heads make larger partial results, so their splits are longer and fewer.
  const AttentionShape& shape = problem.attention.shape;
  const int64_t weight =
      std::min<int64_t>(ceil_div<int64_t>(shape.heads / shape.kv_heads, 32), kMost);
  problem.num_splits = static_cast<int>(std::min(ceil_div(kCtas, shape.kv_heads), kMost / weight));
  problem.split_keys = static_cast<int>(kKeys * weight);
}

PagedDivision divide_paged(const PagedProblem& problem, kernels::PagedTile tile, int decode_rows,
                           bool bound_by_memory, int ctas) {
  const AttentionShape& shape = problem.attention.shape;
  const int64_t all_rows = shape.batch * shape.queries * shape.heads;
  PagedDivision division = {.tile = tile,
                            .most_split_rows = decode_rows,
                            .workers = std::max(ctas / tile.ctas(), 1),
                            .team_size = 1};
  if (problem.num_splits > 0) {
    bound_fixed_splits(problem, division);
  } else if (!form_teams(problem, bound_by_memory, division)) {
    division.partial_rows =
        tile_rows(problem, tile) * kernels::kMostWavesOfSplits * division.workers;
    division.merged_rows = std::min(all_rows, division.partial_rows / 2);
  }
  if (problem.unrounded) {
    division.partial_rows += all_rows;
    division.merged_rows = all_rows;
  }
  return division;
}

kernels::CacheSide side_of(const TensorView& cache, const kernels::HeadScale& scale) {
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
  const auto stride = [&](int axis) { return rows.strides[axis] * size_of(rows.dtype) / 2; };
  return {static_cast<const kernels::u16*>(rows.data),
          row_strides(problem, stride(0), stride(1), stride(2))};
}

PagedProblem with_wide_queries(PagedProblem problem, Launches& launches) {
  if (!std::exchange(problem.attention.e4m3, false)) return problem;
  problem.q = addressable(problem.q, launches);
  widen(problem.q, problem.attention.dtype, launches);
  return problem;
}

kernels::PagedBaseParams schedule_paged(const PagedProblem& problem,
                                        const AttentionOutputs& outputs,
                                        const PagedDivision& division, int piece_rows,
                                        Launches& launches) {
  const AttentionShape& shape = problem.attention.shape;
  const Workspace workspace(problem, division, launches);
  const int64_t requests = std::max<int64_t>(problem.requests, 1);
  const int teams = std::max(division.teams, 1);
  const kernels::PageTable& table = problem.table;
  const kernels::PagedHeads heads = {FastDivmod(shape.kv_heads),
                                     FastDivmod(shape.heads / shape.kv_heads)};
  const kernels::SchedulePagedParams schedule = {
      .query_offsets = problem.query_offsets.value_or(kernels::IndexTable{}),
      .key_offsets = problem.key_offsets.value_or(kernels::IndexTable{}),
      .lengths = table.lengths,
      .requests = static_cast<int>(problem.requests),
      .queries = static_cast<int>(shape.queries),
      .most_keys = table.pages > 0 ? table.most_keys : 0,  // page 0 stands in for bad ids
      .reach = problem.attention.reach,
      .heads = heads,
      .block_keys = FastDivmod(division.tile.block_keys),
      .tile_rows = FastDivmod(division.tile.rows),
      .workers = division.workers,
      .overhead = ceil_div(kOverheadKeys, division.tile.block_keys),
      .shortest_split = FastDivmod(shortest_split(problem, division.tile)),
      .totals = workspace.totals,
      .merges_all = problem.unrounded,
      .stream_k = division.teams > 0 || division.static_splits > 0,
      .never_splits = division.never_splits,
      .teams = FastDivmod(teams),
      .team_size = FastDivmod(division.team_size),
      .teams_per_request = FastDivmod(std::max<int64_t>(teams / requests, 1)),
      .requests_per_team = FastDivmod(ceil_div<int64_t>(requests, teams)),
      .is_static = division.static_splits > 0,
      .static_splits = FastDivmod(std::max(division.static_splits, 1)),
      .fixed_splits = problem.num_splits,
      .most_split_rows = division.most_split_rows,
      .unsorted = workspace.unsorted,
      .sorted = workspace.sorted};
  if (!schedule.stream_k)
    launches.launch(kSchedulePaged, {}, schedule, "divides the work, from the lengths");

  const TensorView& out = outputs.out;
  const int entry_bytes =
      table.ids.data == nullptr ? 1 : size_of(table.ids.wide ? DType::int64 : DType::int32);
  return {
      .entries = static_cast<const kernels::u8*>(table.ids.data),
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
                  .residual = outputs.residual ? static_cast<kernels::u8*>(outputs.residual->data)
                                               : nullptr,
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
          side_of(problem.k, problem.attention.scales.k),
          side_of(problem.v, problem.attention.scales.v),
          q,
          static_cast<int>(problem.attention.shape.head_dim),
          score_params(problem.attention, biased),
          problem.mask,
          problem.attention.scales.q,
          problem.attention.e4m3};
}

void merge_splits(const kernels::PagedResults& results, const PagedDivision& division,
                  Launches& launches) {
  if (division.merged_rows == 0) return;
  const int64_t most_ctas = int64_t{kMergeCtasPerSm} * division.workers * division.tile.ctas();
  const int abreast = division.abreast;
  const kernels::MergeSplitsParams params = {
      results, abreast, FastDivmod(ceil_div(results.value_dim, kernels::merged_columns(abreast)))};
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
          .cache_element = element_of(cache.dtype),
          .row_chunks = kernels::FastDivmod(rows.shape[3] / kernels::kChunkColumns),
          .scale = scale};
}

std::string PagedKernel::check_as(const PagedVariant& variant, Launches& launches) const {
  const auto attend = [&](const PagedProblem& problem, const AttentionOutputs& outputs, int sms) {
    launch(problem, outputs, divide(problem, sms), launches);
  };
  std::string fault = check_paged(on_gpu(launches), variant, attend);
  if (!fault.empty() || variant.fp8_cache) return fault;
  return check_forward(on_gpu(launches),
                       {element_of(variant.dtype), variant.head_dim, variant.value_dim, false,
                        variant.modifies_scores, variant.modifies_scores},
                       [&](const auto& problem, const auto& inputs, const auto& outputs) {
                         attend(as_paged(problem, inputs, outputs), outputs, 32);
                       });
}

const PagedKernel* choose_paged(const PagedProblem& problem, const AttentionOutputs& outputs,
                                Launches& launches) {
  require_16_bits(problem.attention);
  const auto ranking =
      launches.rank<PagedKernel>(problem, sm80::rank_decode, sm90::rank_paged, sm80::rank_paged);
  require_writable("out", outputs.out);
  if (outputs.out.size() > 0) return &launches.choose(ranking);
  launches.skip(ranking);
  return nullptr;
}

void paged_attention(PagedProblem problem, const AttentionOutputs& outputs, Launches& launches) {
  fix_splits(problem, launches.settings());
  if (const PagedKernel* const kernel = choose_paged(problem, outputs, launches))
    kernel->launch(problem, outputs, kernel->divide(problem, launches.sms()), launches);
}

void append_kv(const AppendProblem& problem, Launches& launches) {
  if (problem.k.cache.dtype == DType::float32) {
    fail<Unsupported>(
        "k_cache has dtype float32; on a GPU float16, bfloat16 and float8_e4m3fn are accepted");
  }
  if (problem.k.rows.size() == 0) return;
  launch_appending(kAppendKv,
                   kernels::AppendParams{
                       {problem.slots, problem.pages() * problem.page_size(), problem.page_size()},
                       {appended_side(problem.k), appended_side(problem.v)},
                       static_cast<kernels::u32>(problem.k.rows.shape[2])},
                   static_cast<int>(problem.tokens()), launches);
}

void list_paged_auxiliary(KernelList& list) { list.add(kGather, kSchedulePaged, kMergeSplits); }

void list_paged(KernelList& list, bool fp8) {
  sm90::list_paged(list, fp8);
  sm80::list_paged(list, fp8);
  list_paged_auxiliary(list);
}

void list_paged_attention(KernelList& list) {
  for (const bool fp8 : {false, true}) list_paged(list, fp8);
}

void list_quantized_paged_attention(KernelList& list) {
  sm90::list_paged_for_e4m3_queries(list);
  list_paged(list, true);
  list.add(kWidenRows);
}

void list_append_kv(KernelList& list) { list.add(kAppendKv); }

}  // namespace truetile::gpu
