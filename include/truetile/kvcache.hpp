#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "truetile/paged.hpp"

namespace truetile {

/// k and v are (requests, new, kv_heads, dim), or (total_new, kv_heads, dim) with offsets.
struct NewTokens {
  TensorView k;
  TensorView v;
  std::optional<TensorView> cu_seqlens_k_new = {};
};

/// Turns the first `rotary_dim` columns of the queries and the new keys, a multiple of 16. New key
/// t is at position start + t. So is query t under a mask; with none, every query is at start.
struct Rotary {
  TensorView cos;  ///< (positions, rotary_dim / 2)
  TensorView sin;
  bool interleaved = true;  ///< pairs column 2m with 2m + 1, and not m with m + rotary_dim / 2
  std::optional<TensorView> starts = {};  ///< (requests); `cache_seqlens` by default
};

/// A request's keys fill one row of the cache, (rows, max_keys, kv_heads, dim), or the pages in one
/// row of `page_table`. The rest is as in PagedInputs.
struct KvCacheInputs {
  TensorView q;
  PagedCache cache;

  /// The keys before this call, left padding included: for all requests, or (requests). If there
  /// is none, every row is full.
  std::optional<std::variant<std::int64_t, TensorView>> cache_seqlens = {};
  std::optional<TensorView> page_table = {};       ///< (rows, max_pages)
  std::optional<TensorView> cache_batch_idx = {};  ///< (requests): its row; else its own index
  std::optional<TensorView> cache_leftpad = {};    ///< (requests): the first key that is seen
  std::optional<TensorView> cu_seqlens_q = {};
  std::optional<NewTokens> appended = {};
  std::optional<Rotary> rotary = {};

  /// With a float8_e4m3fn q, the new tokens are such codes too, and there is no rotary.
  CacheScale q_scale = 1.0F;
};

/// Writes the new tokens into the cache, and computes paged_attention() to all its keys. On a GPU
/// it only enqueues work.
void kvcache_attention(const KvCacheInputs& inputs, const AttentionOutputs& outputs,
                       const PagedOptions& options = {}, const Execution& execution = {});

/// Checks the arguments and returns the sizes that the outputs need. Ragged queries have batch 1.
AttentionShape kvcache_attention_shape(const KvCacheInputs& inputs,
                                       const PagedOptions& options = {});

Plan explain_kvcache_attention(const KvCacheInputs& inputs, const PagedOptions& options = {},
                               const TargetOverride& target = {},
                               const Settings& settings = Settings::from_environment());

}  // namespace truetile
