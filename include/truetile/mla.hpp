#pragma once

#include <cstdint>
#include <optional>

#include "truetile/paged.hpp"

namespace truetile {

inline constexpr std::int64_t kMlaLatentDim = 512;
inline constexpr std::int64_t kMlaRopeDim = 64;

/// A token of the cache is one key for all heads: its latent part, which is also its value, and
/// then its rotary part. The queries are a request's last tokens, under a causal mask.
struct MlaInputs {
  TensorView q_nope;  ///< (requests, heads, 512) or (requests, queries, heads, 512)
  TensorView q_pe;    ///< the same, with 64 columns
  /// (pages, page_size, 576), in the dtype of the queries or float8_e4m3fn. It holds
  /// value / kv_scale, and its layout is as free as that of a PagedCache.
  TensorView kv_cache;
  TensorView page_table;       ///< (requests, max_pages), int32 or int64
  TensorView kv_lens;          ///< (requests), counting the new tokens too
  CacheScale kv_scale = 1.0F;  ///< a float, or a tensor of one element
  /// (requests + 1), as in PagedInputs. The queries are then (total_queries, heads, dim), and `lse`
  /// is (heads, total_queries).
  std::optional<TensorView> cu_seqlens_q = {};
};

struct MlaOptions {
  /// Of q . k. It is required, since a model's scale does not follow from these dims.
  std::optional<double> scale = {};

  /// The parts into which every request's keys are split. If it is given, a request's bits do not
  /// depend on the other requests.
  std::optional<std::int64_t> num_splits = {};
};

/// Multi-head latent attention over a paged cache. `out` has the shape and dtype of q_nope, and
/// `lse` is (requests, heads) or (requests, heads, queries). On a GPU it only enqueues work.
void mla_decode(const MlaInputs& inputs, const AttentionOutputs& outputs, const MlaOptions& options,
                const Execution& execution = {});

/// Checks the arguments and returns the sizes that the outputs need.
AttentionShape mla_decode_shape(const MlaInputs& inputs, const MlaOptions& options);

Plan explain_mla_decode(const MlaInputs& inputs, const MlaOptions& options,
                        const TargetOverride& target = {},
                        const Settings& settings = Settings::from_environment());

}  // namespace truetile
