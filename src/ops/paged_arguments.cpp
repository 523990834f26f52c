#include "ops/paged_arguments.hpp"

#include <array>

#include "base/text.hpp"
#include "ops/attention_arguments.hpp"
#include "ops/cache_arguments.hpp"
#include "ops/packing.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

constexpr const char* kKeyCacheAxes = "(pages, page_size, kv_heads, head_dim)";
constexpr const char* kValueCacheAxes = "(pages, page_size, kv_heads, value_dim)";

// All but the layout and the dims. `first` is the call's first argument.
void require_caches(Argument k, Argument v, Argument first) {
  require_tensor(k, 4, kKeyCacheAxes);
  require_tensor(v, 4, kValueCacheAxes);
  const auto& shape = k.view.shape;
  require_shape(v, {shape[0], shape[1], shape[2], v.view.shape[3]}, kValueCacheAxes);
  require_cache(k, first);
  require_same_dtype(v, k);
  require_same_device(v, first);
}

// Tokens that are only appended belong to no request.
kernels::CacheFactor head_factors(const char* name, const CacheScale& scale, Argument cache,
                                  std::optional<int64_t> requests = {}) {
  constexpr const char* kAxes = "one element, or (kv_heads,)";
  if (const auto* const tensor = std::get_if<TensorView>(&scale)) {
    const int64_t heads = cache.view.shape[2];
    require_tensor({name, *tensor}, tensor->rank, kAxes);
    if (tensor->size() != 1 && requests && tensor->rank == 2) {
      require_shape({name, *tensor}, {*requests, heads}, "(requests, kv_heads)");
    } else if (tensor->size() != 1) {
      require_shape({name, *tensor}, {heads}, kAxes);
    }
  }
  return cache_factor(name, scale, cache);
}

AppendedRows appended_rows(Argument rows, int64_t tokens, const char* axes, Argument cache,
                           const kernels::CacheFactor& scale) {
  const int64_t heads = cache.view.shape[2];
  const int64_t dim = cache.view.shape[3];
  require_shape(rows, {tokens, heads, dim}, axes);
  require_same_device(rows, cache);
  if (heads < 1 || dim < 8 || dim % 8 != 0 || heads > kMostRows / dim) {
    fail(cache.name, " has ", heads, " heads of dim ", dim,
         "; positive multiples of 8 are accepted as the dim, and 1 to 2^29 / dim heads");
  }
  return {Batching{.packed = true}.batched(rows.view), cache_in_place(cache), scale};
}

}  // namespace

PagedProblem validate_without_table(const TensorView& q, const PagedCache& cache,
                                    const std::optional<TensorView>& cu_seqlens_q,
                                    const TensorView* page_ids, const PagedOptions& options) {
  const Argument first = {"q", q};
  const Argument k = {"k_cache", cache.k};
  const Argument v = {"v_cache", cache.v};
  const Batching batching = {cu_seqlens_q.has_value()};
  batching.require_tensor(first, 4, kQueryAxes);
  require_floats(first.name, first.view.dtype);
  require_caches(k, v, first);

  const TensorView queries = batching.batched(q);
  const auto& pool = k.view.shape;
  const AttentionShape shape = {
      .batch = queries.shape[0],
      .queries = queries.shape[1],
      .keys = page_ids != nullptr ? most_keys(*page_ids, k.view) : (pool[0] > 0 ? pool[1] : 0),
      .heads = queries.shape[2],
      .kv_heads = pool[2],
      .head_dim = queries.shape[3],
      .value_dim = v.view.shape[3]};
  require_shape(k, {pool[0], pool[1], pool[2], shape.head_dim}, kKeyCacheAxes);
  AttentionProblem attention =
      validate(shape, first.view.dtype, options.attention, {k.name, v.name});
  require_few_rows(first, shape);
  if (const double probability = options.attention.dropout.probability; probability != 0)
    fail<Unsupported>("dropout_p is ", probability, "; on a paged cache only 0 is accepted");
  const int64_t requests =
      cu_seqlens_q ? count_sequences({"cu_seqlens_q", *cu_seqlens_q}) : shape.batch;
  add_head_tables(attention, options.attention, first, requests, "(heads,) or (requests, heads)");

  PagedProblem problem = {.attention = attention,
                          .requests = requests,
                          .q = queries,
                          .k = cache_in_place(k),
                          .v = cache_in_place(v),
                          .table = {.page_size = static_cast<int>(pool[1]),
                                    .pages = static_cast<int>(pool[0]),
                                    .most_keys = static_cast<int>(shape.keys)},
                          .k_scale = head_factors("k_scale", cache.k_scale, k, requests),
                          .v_scale = head_factors("v_scale", cache.v_scale, v, requests),
                          .num_splits = splits_of(options.num_splits)};
  if (cu_seqlens_q) {
    problem.query_offsets = index_table({"cu_seqlens_q", *cu_seqlens_q}, first);
  }
  return problem;
}

PagedProblem validate(const PagedInputs& inputs, const PagedOptions& options) {
  PagedProblem problem = validate_without_table(inputs.q, inputs.cache, inputs.cu_seqlens_q,
                                                &inputs.page_table, options);
  problem.table = page_table(inputs.page_table, inputs.kv_lens, problem.requests, inputs.cache.k,
                             {"q", inputs.q});
  return problem;
}

AttentionOutputs validate(const AttentionOutputs& outputs, const AttentionShape& shape,
                          const PagedInputs& inputs, const PagedOptions& options) {
  const std::array read = {Argument{"q", inputs.q},
                           Argument{"k_cache", inputs.cache.k},
                           Argument{"v_cache", inputs.cache.v},
                           Argument{"page_table", inputs.page_table},
                           Argument{"kv_lens", inputs.kv_lens},
                           optional_argument("cu_seqlens_q", inputs.cu_seqlens_q),
                           optional_argument("sinks", options.attention.sinks),
                           optional_argument("alibi_slopes", options.attention.alibi_slopes),
                           scale_argument("k_scale", inputs.cache.k_scale),
                           scale_argument("v_scale", inputs.cache.v_scale)};
  const Batching batching = {inputs.cu_seqlens_q.has_value()};
  validate(outputs, shape, batching, read);
  return {batching.batched(outputs.out), batching.batched(outputs.lse)};
}

AppendProblem validate_append(const TensorView& k, const TensorView& v, const PagedCache& cache,
                              const TensorView& slots) {
  constexpr const char* kKeyAxes = "(tokens, kv_heads, head_dim)";
  const Argument keys = {"k", k};
  const Argument values = {"v", v};
  const Argument k_cache = {"k_cache", cache.k};
  const Argument v_cache = {"v_cache", cache.v};
  const Argument places = {"slots", slots};
  require_tensor(keys, 3, kKeyAxes);
  require_floats(keys.name, k.dtype);
  require_same_dtype(values, keys);
  require_caches(k_cache, v_cache, keys);
  const int64_t tokens = k.shape[0];
  if (tokens > kMostRows) fail("k has ", tokens, " tokens; 0 to 2^29 are accepted");
  require_shape(places, {tokens}, "(tokens,)");

  const AppendProblem problem = {
      .k = appended_rows(keys, tokens, kKeyAxes, k_cache,
                         head_factors("k_scale", cache.k_scale, k_cache)),
      .v = appended_rows(values, tokens, "(tokens, kv_heads, value_dim)", v_cache,
                         head_factors("v_scale", cache.v_scale, v_cache)),
      .slots = index_table(places, keys)};
  const std::array read = {keys, values, places, scale_argument("k_scale", cache.k_scale),
                           scale_argument("v_scale", cache.v_scale)};
  require_writable_caches(k_cache, v_cache, read);
  return problem;
}

void require_writable_caches(Argument k_cache, Argument v_cache, std::span<const Argument> read) {
  require_own_memory(std::array{k_cache}, read);
  require_own_memory(std::array{v_cache}, read);
  require_no_common_element(v_cache, k_cache);
}

}  // namespace truetile::ops
