#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "truetile/mla.hpp"

namespace truetile {

/// A paged cache with one head. A token's slot is page * page_size + its place in the page.
struct LatentCache {
  /// (pages, page_size, width), with a last stride of 1. It is never copied.
  TensorView data;
  /// Without one, a token is its values. The FP8 formats have bytes (uint8 or float8_e4m3fn):
  /// "deepseek_v3.2" 656 for 576 values, "deepseek_v4" 584 for 512, and "deepseek_indexer" four
  /// more than it has values.
  std::optional<std::string> format = {};
};

/// Each query attends to its own list of slots. A key has 576 or 512 columns, and its first 512 are
/// its value.
struct SparseInputs {
  TensorView q;  ///< (queries, heads, 576 or 512)
  LatentCache kv_cache;
  /// (queries, top_k), int32 or int64. -1 is skipped, and any other slot outside the pool makes the
  /// query's results NaN.
  TensorView indices;
  std::optional<TensorView> index_lens = {};  ///< (queries): how many leading entries count
  std::optional<TensorView> q_pe = {};        ///< (queries, heads, 64), which follow the 512 of `q`
  std::optional<TensorView> sinks = {};       ///< (heads)
};

/// `out` is (queries, heads, 512), and `lse` is (heads, queries). On a GPU it only enqueues work.
void sparse_attention(const SparseInputs& inputs, const AttentionOutputs& outputs,
                      const MlaOptions& options, const Execution& execution = {});

Plan explain_sparse_attention(const SparseInputs& inputs, const MlaOptions& options,
                              const TargetOverride& target = {},
                              const Settings& settings = Settings::from_environment());

/// Writes `kv`, which is (tokens, dim), to its `slots`. -1 skips a token.
void append_latent(const TensorView& kv, const LatentCache& cache, const TensorView& slots,
                   const Execution& execution = {});

}  // namespace truetile
