#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "truetile/attention.hpp"

namespace truetile {

/// A float, or a tensor on the cache's device: one float, (kv_heads), or in attention (requests,
/// kv_heads).
using CacheScale = std::variant<float, TensorView>;

/// k is (pages, page_size, kv_heads, head_dim) and v is (pages, page_size, kv_heads, value_dim).
/// They have the dtype of the queries, or float8_e4m3fn, and hold value / scale. They are never
/// copied: any strides are accepted as long as the last is 1, but on a GPU every row must start on
/// a multiple of 16 bytes. Position i of page p is slot p * page_size + i.
struct PagedCache {
  TensorView k;
  TensorView v;
  CacheScale k_scale = 1.0F;
  CacheScale v_scale = 1.0F;
};

/// q is (requests, queries, heads, head_dim), or (total_queries, heads, head_dim) with
/// `cu_seqlens_q`. The indices are int32 or int64, on the device of q.
struct PagedInputs {
  TensorView q;
  PagedCache cache;
  TensorView page_table;  ///< (requests, max_pages); entries that no query needs are not followed
  TensorView kv_lens;     ///< (requests), counting the new tokens too
  std::optional<TensorView> cu_seqlens_q = {};

  /// (total_queries, most_new_tokens), boolean: which of its own request's new tokens each query
  /// sees, in place of the causal rule. Cached keys stay visible, as far as the window reaches.
  std::optional<TensorView> mask = {};

  /// Of a float8_e4m3fn q, which needs such a cache too. The output is then float16 or bfloat16.
  CacheScale q_scale = 1.0F;
};

struct PagedOptions {
  AttentionOptions attention = {.causal = true};

  /// The parts into which the keys of a request with few queries are split. If it is given, a
  /// request's bits do not depend on the other requests.
  std::optional<std::int64_t> num_splits = {};
};

/// Attention of each request's queries, which are its last tokens, to its keys in the cache. The
/// outputs are as for attention(). On a GPU it only enqueues work.
void paged_attention(const PagedInputs& inputs, const AttentionOutputs& outputs,
                     const PagedOptions& options = {}, const Execution& execution = {});

/// Checks the arguments and returns the sizes that the outputs need. Ragged queries have batch 1.
AttentionShape paged_attention_shape(const PagedInputs& inputs, const PagedOptions& options = {});

Plan explain_paged_attention(const PagedInputs& inputs, const PagedOptions& options = {},
                             const TargetOverride& target = {},
                             const Settings& settings = Settings::from_environment());

/// Writes token i of k and v, which are (tokens, kv_heads, dim), to slot `slots[i]` of the cache,
/// divided by the scales. A slot of -1 is skipped.
void append_kv(const TensorView& k, const TensorView& v, const PagedCache& cache,
               const TensorView& slots, const Execution& execution = {});

}  // namespace truetile
