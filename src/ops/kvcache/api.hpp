#pragma once

#include "ops/kvcache/problem.hpp"
#include "ops/paged/api.hpp"
#include "truetile/kvcache.hpp"

namespace truetile::ops {

struct KvCacheAttention {
  static constexpr const char* kName = "kvcache_attention";
  static constexpr auto kList = gpu::list_kvcache_attention;
  using Tensor = std::optional<TensorView>;

  KvCacheInputs inputs;  // whose `appended` and `rotary` are not read: the members below hold them
  PagedOptions options;
  ForwardResults results = {};
  Tensor k = {};
  Tensor v = {};
  Tensor cu_seqlens_k_new = {};
  Tensor rotary_cos = {};
  Tensor rotary_sin = {};
  bool rotary_interleaved = true;
  Tensor rotary_seqlens = {};
  bool quantized = false;  // as in AttentionArguments

  void fields(auto&& visit) {
    visit(inputs.q, {"q", query_dtypes(quantized)});
    if (quantized) visit(inputs.q_scale, {"q_scale"});
    visit(k, {"k", query_dtypes(quantized)});
    visit(v, {"v", query_dtypes(quantized)});
    visit(options.attention.sinks, {"sinks"});
    visit(options.attention.alibi_slopes, {"alibi_slopes"});
    cache_fields(visit, inputs.cache, k ? Role::updated : Role::input);
    visit(inputs.cache_seqlens, {"cache_seqlens", kIndices});
    visit(inputs.page_table, {"page_table", kIndices});
    visit(inputs.cache_batch_idx, {"cache_batch_idx", kIndices});
    visit(inputs.cache_leftpad, {"cache_leftpad", kIndices});
    visit(inputs.cu_seqlens_q, {"cu_seqlens_q", kIndices});
    visit(cu_seqlens_k_new, {"cu_seqlens_k_new", kIndices});
    visit(rotary_cos, {"rotary_cos"});
    visit(rotary_sin, {"rotary_sin"});
    visit(rotary_interleaved, {"rotary_interleaved"});
    visit(rotary_seqlens, {"rotary_seqlens", kIndices});
    score_fields(visit, options.attention);
    visit(options.num_splits, {"num_splits"});
    visit(results.out);
    visit(results.lse);
  }

  Batching batching() const { return {inputs.cu_seqlens_q.has_value()}; }

  KvCacheProblem validate();
  void check_values(const KvCacheProblem& problem, const Execution& execution) const;
  static std::string describe(const KvCacheProblem& problem) {
    return PagedAttention::describe(problem.paged);
  }
  void cpu(const KvCacheProblem& problem) const {
    cpu::kvcache_attention(problem, results.batched(batching()));
  }
  void gpu(const KvCacheProblem& problem, gpu::Launches& launches) const {
    gpu::kvcache_attention(problem, results.batched(batching()), launches);
  }
};

struct QuantizedKvCacheAttention : KvCacheAttention {
  static constexpr const char* kName = "quantized_kvcache_attention";
  static constexpr auto kList = gpu::list_quantized_kvcache_attention;
  QuantizedKvCacheAttention() { quantized = true; }
};

}  // namespace truetile::ops
