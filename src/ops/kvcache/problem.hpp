// A validated call of kvcache_attention(), as the back ends see it.
#pragma once

#include <functional>

#include "dispatch/self_check.hpp"
#include "ops/paged/problem.hpp"
#include "paged/params.hpp"

namespace truetile {

// It is served in two steps. The first fills scratch, which the second, paged attention, reads.
struct KvCacheProblem {
  struct Scratch {
    int* indices;
    void* queries;
  };

  PagedProblem paged;  // without the ids and lengths of its table
  kernels::CacheRequests requests;
  kernels::SeenTable seen;
  kernels::Rotation rotation = {};
  AppendedRows k = {};  // the rows are (requests or 1, tokens, kv_heads, dim), or else absent
  AppendedRows v = {};
  bool needs_step = true;  // otherwise a GPU can attend to the cache as it is

  bool rotates() const { return rotation.pairs > 0; }
  int64_t scratch_indices() const { return paged.requests * (seen.width + 1); }
  int64_t scratch_queries() const { return rotates() ? paged.q.size() : 0; }

  kernels::SeenTable seen_in(Scratch scratch) const {
    kernels::SeenTable table = seen;
    table.lengths = scratch.indices;
    table.ids = scratch.indices + paged.requests;
    return table;
  }

  PagedProblem attention_from(Scratch scratch) const {
    PagedProblem problem = paged;
    problem.table.ids = {seen_in(scratch).ids};
    problem.table.lengths = {seen_in(scratch).lengths};
    if (const auto& shape = paged.q.shape; rotates()) {
      problem.q = TensorView::contiguous(scratch.queries, paged.q.dtype,
                                         {shape[0], shape[1], shape[2], shape[3]}, paged.q.device);
    }
    return problem;
  }
};

}  // namespace truetile

namespace truetile::cpu {

// No request may have a fault, and the pages that it needs must lie in the pool.

void step_cache(const KvCacheProblem& problem, KvCacheProblem::Scratch scratch);
void kvcache_attention(const KvCacheProblem& problem, const AttentionOutputs& outputs);

}  // namespace truetile::cpu

namespace truetile::gpu {

void kvcache_attention(KvCacheProblem problem, const AttentionOutputs& outputs, Launches& launches);
void list_kvcache_attention(KernelList& list);
void list_quantized_kvcache_attention(KernelList& list);

// Says how a back end's results differ from those of the CPU; empty if no bit does.
using CacheStepBackend = std::function<void(const KvCacheProblem&, KvCacheProblem::Scratch)>;
std::string check_cache_step(const Placement& place, const CacheStepBackend& backend);

}  // namespace truetile::gpu
