#include "ops/paged_arguments.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/checked.hpp"
#include "ops/attention_arguments.hpp"
#include "ops/packing.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

constexpr int64_t kMostRows = 1 << 29;
constexpr int64_t kMostPages = std::numeric_limits<int>::max();
constexpr int kRowAlignment = 16;  // in bytes, on a GPU

constexpr const char* kKeyCacheAxes = "(pages, page_size, kv_heads, head_dim)";
constexpr const char* kValueCacheAxes = "(pages, page_size, kv_heads, value_dim)";
constexpr const char* kTableAxes = "(requests, max_pages)";

Batching batching_of(const PagedInputs& inputs) { return {inputs.cu_seqlens_q.has_value()}; }

Argument scale_argument(const char* name, const CacheScale& scale) {
  const auto* const tensor = std::get_if<TensorView>(&scale);
  return {name, tensor != nullptr ? *tensor : kAbsent};
}

// All but the layout and the dims. `first` is the call's first argument.
void require_caches(Argument k, Argument v, Argument first) {
  require_tensor(k, 4, kKeyCacheAxes);
  require_tensor(v, 4, kValueCacheAxes);
  const auto& shape = k.view.shape;
  require_shape(v, {shape[0], shape[1], shape[2], v.view.shape[3]}, kValueCacheAxes);
  if (shape[0] > kMostPages) fail(k.name, " has ", shape[0], " pages; 0 to 2^31 - 1 are accepted");
  if (shape[1] < 1 || shape[1] > kMostRows) {
    fail(k.name, " has page size ", shape[1], "; 1 to 2^29 is accepted");
  }
  if (k.view.dtype != first.view.dtype && k.view.dtype != DType::float8_e4m3fn) {
    fail(k.name, " has dtype ", k.view.dtype, "; it must be ", first.view.dtype, ", like ",
         first.name, ", or float8_e4m3fn");
  }
  require_same_dtype(v, k);
  require_same_device(k, first);
  require_same_device(v, first);
}

void require_aligned_rows(Argument cache) {
  const auto& [name, view] = cache;
  const int elements = kRowAlignment / size_of(view.dtype);
  if (view.shape[3] % elements != 0) {
    fail(name, " has head dim ", view.shape[3], "; on a GPU, multiples of ", elements,
         " are accepted for ", view.dtype);
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % kRowAlignment != 0) {
    fail(name, " has address ", view.data, "; a cache is never copied, so on a GPU a multiple of ",
         kRowAlignment, " is accepted");
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] % elements != 0) {
      fail(name, " has strides ", strides_of(view), "; a cache is never copied, so on a GPU ",
           "multiples of ", elements, " are accepted for all but the last");
    }
  }
}

// The stride of an axis of size 1 may be anything, and is replaced by one that is aligned too.
TensorView cache_in_place(Argument cache) {
  TensorView view = cache.view;
  if (view.size() == 0) return view;
  if (view.strides[3] != 1) {
    fail(cache.name, " has strides ", strides_of(view),
         "; a cache is never copied, so only a last stride of 1 is accepted");
  }
  if (view.device.is_cuda()) require_aligned_rows(cache);
  for (int axis = 0; axis < 3; ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = view.shape[3];
  }
  return view;
}

kernels::CacheFactor cache_factor(const char* name, const CacheScale& scale, Argument cache) {
  if (const auto* const constant = std::get_if<float>(&scale)) {
    if (!(*constant > 0 && std::isfinite(*constant))) {
      fail(name, " is ", *constant, "; a positive, finite float32 is accepted");
    }
    return {.constant = *constant};
  }
  constexpr const char* kAxes = "one element, or (kv_heads,)";
  const Argument tensor = scale_argument(name, scale);
  require_tensor(tensor, tensor.view.rank, kAxes);
  if (tensor.view.size() != 1) require_shape(tensor, {cache.view.shape[2]}, kAxes);
  return {.table = head_table(tensor, cache)};
}

int64_t count_requests(const PagedInputs& inputs, const AttentionShape& shape) {
  const int64_t rows = checked_product("the size of q", {shape.batch, shape.queries, shape.heads});
  if (rows > kMostRows || shape.batch > kMostRows) {
    fail("q has shape ", shape_of(inputs.q),
         "; at most 2^29 requests, and 2^29 queries times heads in all, are accepted");
  }
  return inputs.cu_seqlens_q ? count_sequences({"cu_seqlens_q", *inputs.cu_seqlens_q})
                             : shape.batch;
}

kernels::PageTable page_table(const PagedInputs& inputs, int64_t requests, int64_t most_keys) {
  const Argument q = {"q", inputs.q};
  const Argument ids = {"page_table", inputs.page_table};
  const Argument lengths = {"kv_lens", inputs.kv_lens};
  require_shape(ids, {requests, ids.view.shape[1]}, kTableAxes);
  require_shape(lengths, {requests}, "(requests,)");
  return {.ids = index_table(ids, q),
          .request_stride = ids.view.strides[0],
          .lengths = index_table(lengths, q),
          .page_size = static_cast<int>(inputs.cache.k.shape[1]),
          .pages = static_cast<int>(inputs.cache.k.shape[0]),
          .most_keys = static_cast<int>(most_keys)};
}

int splits_of(const PagedOptions& options) {
  if (!options.num_splits) return 0;
  const int64_t splits = *options.num_splits;
  if (splits < 1 || splits > kMostSplits) {
    fail("num_splits is ", splits, "; 1 to ", kMostSplits, " is accepted, or none");
  }
  return static_cast<int>(splits);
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

PagedProblem validate(const PagedInputs& inputs, const PagedOptions& options) {
  const Argument q = {"q", inputs.q};
  const Argument k = {"k_cache", inputs.cache.k};
  const Argument v = {"v_cache", inputs.cache.v};
  const Batching batching = batching_of(inputs);
  batching.require_tensor(q, 4, kQueryAxes);
  require_floats(q.name, q.view.dtype);
  require_caches(k, v, q);
  require_tensor({"page_table", inputs.page_table}, 2, kTableAxes);

  const TensorView queries = batching.batched(inputs.q);
  const auto& pool = k.view.shape;
  const AttentionShape shape = {
      .batch = queries.shape[0],
      .queries = queries.shape[1],
      .keys = std::min(std::min(inputs.page_table.shape[1], kMostRows) * pool[1], kMostRows),
      .heads = queries.shape[2],
      .kv_heads = pool[2],
      .head_dim = queries.shape[3],
      .value_dim = v.view.shape[3]};
  require_shape(k, {pool[0], pool[1], pool[2], shape.head_dim}, kKeyCacheAxes);
  AttentionProblem attention = validate(shape, q.view.dtype, options.attention, {k.name, v.name});
  const int64_t requests = count_requests(inputs, shape);
  add_head_tables(attention, options.attention, q, requests, "(heads,) or (requests, heads)");

  PagedProblem problem = {.attention = attention,
                          .requests = requests,
                          .q = queries,
                          .k = cache_in_place(k),
                          .v = cache_in_place(v),
                          .table = page_table(inputs, requests, shape.keys),
                          .k_scale = cache_factor("k_scale", inputs.cache.k_scale, k),
                          .v_scale = cache_factor("v_scale", inputs.cache.v_scale, v),
                          .num_splits = splits_of(options)};
  if (inputs.cu_seqlens_q) {
    problem.query_offsets = index_table({"cu_seqlens_q", *inputs.cu_seqlens_q}, q);
  }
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
  const Batching batching = batching_of(inputs);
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
                         cache_factor("k_scale", cache.k_scale, k_cache)),
      .v = appended_rows(values, tokens, "(tokens, kv_heads, value_dim)", v_cache,
                         cache_factor("v_scale", cache.v_scale, v_cache)),
      .slots = index_table(places, keys)};
  const std::array read = {keys, values, places, scale_argument("k_scale", cache.k_scale),
                           scale_argument("v_scale", cache.v_scale)};
  require_own_memory(std::array{k_cache}, read);
  require_own_memory(std::array{v_cache}, read);
  require_no_common_element(v_cache, k_cache);
  return problem;
}

}  // namespace truetile::ops
