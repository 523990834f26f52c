#include "cuda/kvcache.hpp"

#include <algorithm>

#include "cuda/append_kv.hpp"
#include "cuda/cache_trial.hpp"
#include "cuda/paged_attention.hpp"
#include "cuda/registry.hpp"

namespace truetile::cuda {
namespace {

using kernels::ceil_div;
using std::int64_t;

kernels::SteppedSide stepped_side(const AppendedRows& part) {
  const TensorView& rows = part.rows;
  if (rows.rank == 0 || rows.size() == 0) return {{.row_chunks = kernels::FastDivmod(1)}};
  return {appended_side(part), rows.strides[0] * size_of(rows.dtype),
          static_cast<int>(rows.shape[2])};
}

// Enough for a thread to take one chunk of the longest request, as long as few would be idle.
int64_t blocks_per_request(const kernels::CacheStepParams& params, int64_t requests,
                           int multiprocessors) {
  constexpr int64_t kBlocksPerMultiprocessor = 8;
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
  const int64_t most = std::max(kBlocksPerMultiprocessor * multiprocessors / requests,
                                uneven && requests < 1 << 16 ? kSharersOfRaggedRequest : 1);
  return std::clamp<int64_t>(ceil_div<int64_t>(work, kernels::kCacheStepThreads), 1, most);
}

void launch_cache_step(const runtime::Kernel& kernel, const KvCacheProblem& problem,
                       KvCacheProblem::Scratch scratch, runtime::Stream& stream) {
  const AppendedRows q = {problem.rotates() ? problem.paged.q : TensorView{},
                          problem.attention_from(scratch).q};
  kernels::CacheStepParams params = {
      problem.requests,
      problem.seen_in(scratch),
      problem.rotation,
      {stepped_side(q), stepped_side(problem.k), stepped_side(problem.v)}};
  const int64_t requests = problem.paged.requests;
  params.request_ctas = blocks_per_request(params, requests, stream.gpu().multiprocessors());
  kernel.launch(stream, requests * params.request_ctas, params, runtime::Kernel::Start::early);
}

std::string check_cache_step(const runtime::Kernel& kernel, runtime::Stream& stream) {
  return try_cache_step(on_gpu(stream),
                        [&](const auto&... call) { launch_cache_step(kernel, call..., stream); });
}

}  // namespace

void kvcache_attention(const KvCacheProblem& problem, const AttentionOutputs& outputs,
                       const Execution& execution) {
  paged_attention(problem.paged, outputs, execution, [&](runtime::Stream& stream) {
    const int64_t query_bytes = problem.scratch_queries() * size_of(DType::bfloat16);
    auto* const memory =
        static_cast<char*>(stream.scratch(query_bytes + problem.scratch_indices() * sizeof(int)));
    const KvCacheProblem::Scratch scratch = {reinterpret_cast<int*>(memory + query_bytes), memory};
    if (problem.paged.requests > 0) {
      launch_cache_step(proven_helper(stream, plan::Helper::step_cache, check_cache_step), problem,
                        scratch, stream);
    }
    return problem.attention_from(scratch);
  });
}

}  // namespace truetile::cuda
