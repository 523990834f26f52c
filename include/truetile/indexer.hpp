#pragma once

#include <cstdint>
#include <optional>

#include "truetile/execution.hpp"
#include "truetile/plan.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

/// A query's score for a key is scale[key] * sum over heads of weight[head] * relu(q[head] . key).
/// Indices are int32 or int64.
struct IndexerInputs {
  TensorView q;        ///< (queries, heads, dim) in float8_e4m3fn, with up to 64 heads of dim 128
  TensorView weights;  ///< (queries, heads) in float32
  /// (pages, page_size, dim + 4) in the format "deepseek_indexer", or with `k_scales`
  /// (pages, page_size, dim) in float8_e4m3fn. It is never copied.
  TensorView k_cache;
  std::optional<TensorView> page_table = {};  ///< (requests, max_pages); else a request is a page
  std::optional<TensorView> kv_lens = {};     ///< (requests); else all that the pages hold
  std::optional<TensorView> k_scales = {};    ///< (pages, page_size) in float32
  /// (requests + 1); else all requests have the same number of queries.
  std::optional<TensorView> cu_seqlens_q = {};
  std::optional<TensorView> starts = {};  ///< (queries): the first key that each sees; else 0
  /// (queries): the first key that each does not see. Else the queries are a request's last tokens,
  /// under a causal mask.
  std::optional<TensorView> ends = {};
};

struct SelectOptions {
  std::optional<std::int64_t> top_k = {};  ///< required
  bool positions = false;                  ///< give places in the request, and not slots
};

/// Writes the slots of each query's best keys to `out`, which is (queries, top_k) in int32. They
/// come in the order of the keys, and -1 fills the rest. Of equal scores, the first keys stay.
/// `lens` is (queries) in int32, and gets their number. On a GPU it only enqueues work.
void select_keys(const IndexerInputs& inputs, const TensorView& out,
                 const std::optional<TensorView>& lens, const SelectOptions& options,
                 const Execution& execution = {});

Plan explain_select_keys(const IndexerInputs& inputs, const SelectOptions& options,
                         const TargetOverride& target = {},
                         const Settings& settings = Settings::from_environment());

}  // namespace truetile
