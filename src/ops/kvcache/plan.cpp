// kvcache_attention on a GPU: one kernel steps the cache, and paged attention follows.
#include "ops/paged/plan.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ops/kvcache/problem.hpp"

namespace truetile::gpu {
namespace {

// Ragged tokens on a paged FP8 cache with left padding, or else a dense batch on rows of 16 bits.
std::string check_step_in_layout(const Placement& place, const CacheStepBackend& backend,
                                 bool paged, DType dtype) {
  constexpr int kRequests = 3;
  constexpr int kMostKeys = 24;
  const bool codes = dtype == DType::float8_e4m3fn;
  const DType stored = paged ? DType::float8_e4m3fn : dtype;
  const int batch = paged ? 1 : kRequests;
  const int page_size = paged ? 8 : kMostKeys;
  CheckCase check(text("a step on a cache of ", stored));
  const auto q = check.add_random(dtype, {batch, 9, 6, 64}, 2);
  const auto k = check.add_random(dtype, {batch, 7, 2, 64}, 2);
  const auto v = check.add_random(dtype, {batch, 7, 2, 48}, 2);
  const auto angles = check.add_random(codes ? DType::float16 : dtype, {1, 1, 1, 32 * 49}, 2);
  const auto k_cache = check.add(stored, {9, page_size, 2, 64});
  const auto v_cache = check.add(stored, {9, page_size, 2, 48});
  const auto ids = check.add(std::vector{4, 0, 8, 1, 7, 2, 6, 3, 5});
  const auto rows = check.add(std::vector{2, 0, 1});
  const auto lengths = check.add(std::vector{5, 17, 0});
  const auto left_pads = check.add(std::vector{2, 9, 0});
  const auto offsets = check.add(std::vector{1, 6, 6, 7});
  const auto indices = check.add(DType::int32, {kRequests, kMostKeys + 1});
  const auto rotated = check.add(dtype, {q.view.size()});

  const auto run = [&](char* base, const CacheStepBackend& step) {
    const auto if_paged = [&](const CheckCase::Tensor& tensor) {
      return kernels::IndexTable{paged ? tensor.data(base) : nullptr};
    };
    const auto table_from = [&](int column) {
      const char* const first = angles.data(base);
      return kernels::HeadTable{first + column * size_of(DType::bfloat16), 49, 1,
                                element_of(angles.view.dtype)};
    };
    step({.paged = {.requests = kRequests, .q = q.at(base)},
          .requests = {.table = {if_paged(ids), 3, {lengths.data(base)}, page_size, 9, kMostKeys},
                       .rows = kRequests,
                       .row_indices = {rows.data(base)},
                       .left_pads = if_paged(left_pads),
                       .queries = {if_paged(offsets), 9},
                       .appended = {if_paged(offsets), 7},
                       .positions = 32,
                       .queries_advance = paged},
          .seen = {.width = kMostKeys,
                   .page_size = paged ? 1 : page_size,
                   .ids_per_page = paged ? page_size : 1,
                   .ids_per_slot = paged ? 1 : 0},
          .rotation = {table_from(0), table_from(25), codes ? 0 : 24, paged},
          .k = {k.at(base), k_cache.at(base), {codes ? 1 : 0.3F}},
          .v = {v.at(base), v_cache.at(base), {codes ? 1 : 0.7F}}},
         {indices.data<int>(base), rotated.data(base)});
  };
  return check.run(
      place, [&](char* base) { run(base, backend); },
      [&](char* base) { run(base, cpu::step_cache); });
}

void step_cache(const KvCacheProblem& problem, KvCacheProblem::Scratch scratch, Launches& launches);

std::string check_step_cache(Launches& launches) {
  launches.plan_for(32);  // so that a request has several CTAs
  return check_cache_step(on_gpu(launches),
                          [&](const auto&... call) { step_cache(call..., launches); });
}

const AuxiliaryKernel kStepCache({"step_cache", "paged/cache_write.cuh", "StepCache",
                                  "CacheStepParams", kernels::kCacheStepThreads, check_step_cache});

kernels::SteppedSide stepped_side(const AppendedRows& part) {
  const TensorView& rows = part.rows;
  if (rows.rank == 0 || rows.size() == 0) return {{.row_chunks = kernels::FastDivmod(1)}};
  return {appended_side(part), rows.strides[0] * size_of(rows.dtype),
          static_cast<int>(rows.shape[2])};
}

// Enough for a thread to take one chunk of the longest request, as long as few would be idle.
int64_t ctas_per_request(const kernels::CacheStepParams& params, int64_t requests, int sms) {
  constexpr int64_t kCtasPerSm = 8;
  constexpr int64_t kEntriesPerThread = 8;
  constexpr int64_t kSharersOfRaggedRequest = 32;  // one of which may hold nearly all the tokens
  const auto& [q, k, v] = params.sides;
  const auto chunks = [](const kernels::SteppedSide& side, const kernels::TokenOwners& owners) {
    return int64_t{owners.tokens} * side.heads * side.row_chunks.value;
  };
  const kernels::TokenOwners& queries = params.requests.queries;
  const kernels::TokenOwners& appended = params.requests.appended;
  const int64_t work = chunks(q, queries) + chunks(k, appended) + chunks(v, appended) +
                       params.seen.width / kEntriesPerThread;
  const bool uneven = queries.ragged() || appended.ragged();
  const int64_t most = std::max(kCtasPerSm * sms / requests,
                                uneven && requests < 1 << 16 ? kSharersOfRaggedRequest : 1);
  return std::clamp<int64_t>(ceil_div<int64_t>(work, kernels::kCacheStepThreads), 1, most);
}

void step_cache(const KvCacheProblem& problem, KvCacheProblem::Scratch scratch,
                Launches& launches) {
  const AppendedRows q = {problem.rotates() ? problem.paged.q : TensorView{},
                          problem.attention_from(scratch).q};
  kernels::CacheStepParams params = {
      problem.requests,
      problem.seen_in(scratch),
      problem.rotation,
      {stepped_side(q), stepped_side(problem.k), stepped_side(problem.v)}};
  const int64_t requests = problem.paged.requests;
  params.request_ctas = ctas_per_request(params, requests, launches.sms());
  launches.launch(kStepCache, {requests * params.request_ctas}, params,
                  "appends the new tokens, and finds the pages");
}

PagedProblem without_step(const KvCacheProblem& problem) {
  PagedProblem paged = problem.paged;
  paged.table = problem.requests.table;
  if (paged.table.ids.data == nullptr) paged.table.request_stride = 1;
  if (!paged.has_lengths) paged.table.most_keys = problem.requests.common_length;
  return paged;
}

}  // namespace

std::string check_cache_step(const Placement& place, const CacheStepBackend& backend) {
  return first_fault(std::array{DType::bfloat16, DType::float16, DType::float8_e4m3fn},
                     [&](DType dtype) {
                       return check_step_in_layout(place, backend, dtype != DType::bfloat16, dtype);
                     });
}

void kvcache_attention(KvCacheProblem problem, const AttentionOutputs& outputs,
                       Launches& launches) {
  if (!problem.needs_step) return paged_attention(without_step(problem), outputs, launches);
  fix_splits(problem.paged, launches.settings());
  // Whatever may refuse the call comes before the step, which writes.
  const PagedKernel* const kernel = choose_paged(problem.paged, outputs, launches);
  PagedDivision division = kernel != nullptr ? kernel->divide(problem.paged, launches.sms())
                                             : PagedDivision{.never_splits = true};
  // One allocation serves both steps, which saves host time.
  constexpr int64_t kAlignment = 256;
  const int64_t queries_at = round_up(workspace_bytes(problem.paged, division), kAlignment);
  const int64_t indices_at = queries_at + problem.scratch_queries() * size_of(DType::bfloat16);
  auto* const memory =
      static_cast<char*>(launches.scratch(indices_at + problem.scratch_indices() * sizeof(int)));
  division.workspace = memory;
  const KvCacheProblem::Scratch scratch = {reinterpret_cast<int*>(memory + indices_at),
                                           memory + queries_at};
  if (problem.paged.requests > 0) step_cache(problem, scratch, launches);
  if (kernel != nullptr)
    kernel->launch(problem.attention_from(scratch), outputs, division, launches);
}

void list_kvcache_attention(KernelList& list) {
  list_paged_attention(list);
  list.add(kStepCache);
}

void list_quantized_kvcache_attention(KernelList& list) {
  list_quantized_paged_attention(list);
  list.add(kStepCache);
}

}  // namespace truetile::gpu
