#include "ops/paged/api.hpp"

#include <algorithm>
#include <limits>

#include "base/integers.hpp"
#include "base/text.hpp"
#include "dispatch/host_copy.hpp"

namespace truetile::ops {
namespace {

constexpr int64_t kMostPages = std::numeric_limits<int>::max();
constexpr int kRowAlignment = 16;  // in bytes, on a GPU

constexpr const char* kTableAxes = "(requests, max_pages)";
constexpr const char* kKeyCacheAxes = "(pages, page_size, kv_heads, head_dim)";
constexpr const char* kValueCacheAxes = "(pages, page_size, kv_heads, value_dim)";

void require_aligned_rows(Argument cache) {
  const auto& [name, view] = cache;
  const int last = view.rank - 1;
  const int elements = kRowAlignment / size_of(view.dtype);
  if (view.shape[last] % elements != 0) {
    fail(name, " has head dim ", view.shape[last], "; on a GPU, multiples of ", elements,
         " are accepted for ", view.dtype);
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % kRowAlignment != 0) {
    fail(name, " has address ", view.data, "; a cache is never copied, so on a GPU a multiple of ",
         kRowAlignment, " is accepted");
  }
  for (int axis = 0; axis < last; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] % elements != 0) {
      fail(name, " has strides ", strides_of(view), "; a cache is never copied, so on a GPU ",
           "multiples of ", elements, " are accepted for all but the last");
    }
  }
}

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

AppendedRows appended_rows(Argument rows, int64_t tokens, const char* axes, Argument cache,
                           const kernels::HeadScale& scale) {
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

kernels::NewTokenMask new_token_mask(Argument mask, const PagedProblem& problem, Argument q) {
  constexpr const char* kAxes = "(total_queries, most_new_tokens)";
  const AttentionShape& shape = problem.attention.shape;
  const TensorView& view = mask.view;
  require_tensor(mask, 2, kAxes);
  const int64_t least = problem.query_offsets ? std::min<int64_t>(shape.queries, 1) : shape.queries;
  require_shape(mask, {shape.batch * shape.queries, std::max(view.shape[1], least)}, kAxes);
  require_dtype(mask, DType::boolean);
  require_same_device(mask, q);
  return {static_cast<const kernels::u8*>(view.data),
          {problem.query_offsets ? 0 : shape.queries * view.strides[0], view.strides[0]},
          view.strides[1],
          static_cast<int>(std::min(view.shape[1], kMostRows))};
}

}  // namespace

void require_cache(Argument cache, Argument first) {
  const auto& [name, view] = cache;
  if (view.shape[0] > kMostPages)
    fail(name, " has ", view.shape[0], " pages; 0 to 2^31 - 1 are accepted");
  if (view.shape[1] < 1 || view.shape[1] > kMostRows) {
    fail(name, " has page size ", view.shape[1], "; 1 to 2^29 is accepted");
  }
  if (first.view.dtype == DType::float8_e4m3fn) require_same_dtype(cache, first);
  if (view.dtype != first.view.dtype && view.dtype != DType::float8_e4m3fn) {
    fail(name, " has dtype ", view.dtype, "; it must be ", first.view.dtype, ", like ", first.name,
         ", or float8_e4m3fn");
  }
  require_same_device(cache, first);
}

TensorView cache_in_place(Argument cache) {
  TensorView view = cache.view;
  if (view.size() == 0) return view;
  const int last = view.rank - 1;
  if (view.strides[last] != 1) {
    fail(cache.name, " has strides ", strides_of(view),
         "; a cache is never copied, so only a last stride of 1 is accepted");
  }
  if (view.device.is_cuda()) require_aligned_rows(cache);
  for (int axis = 0; axis < last; ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = view.shape[last];
  }
  return view;
}

void require_few_rows(Argument q, const AttentionShape& shape) {
  const int64_t rows = checked_product("the size of q", {shape.batch, shape.queries, shape.heads});
  if (rows > kMostRows || shape.batch > kMostRows) {
    fail(q.name, " has shape ", shape_of(q.view),
         "; at most 2^29 requests, and 2^29 queries times heads in all, are accepted");
  }
}

int64_t most_keys(const TensorView& page_ids, const TensorView& cache) {
  require_tensor({"page_table", page_ids}, 2, kTableAxes);
  return std::min(std::min(page_ids.shape[1], kMostRows) * cache.shape[1], kMostRows);
}

kernels::PageTable page_table(const TensorView& page_ids, const TensorView& kv_lens,
                              int64_t requests, const TensorView& cache, Argument q) {
  const Argument ids = {"page_table", page_ids};
  const Argument lengths = {"kv_lens", kv_lens};
  require_shape(ids, {requests, page_ids.shape[1]}, kTableAxes);
  require_shape(lengths, {requests}, "(requests,)");
  return {.ids = index_table(ids, q),
          .request_stride = page_ids.strides[0],
          .lengths = index_table(lengths, q),
          .page_size = static_cast<int>(cache.shape[1]),
          .pages = static_cast<int>(cache.shape[0]),
          .most_keys = static_cast<int>(most_keys(page_ids, cache))};
}

int splits_of(std::optional<int64_t> num_splits) {
  if (!num_splits) return 0;
  if (*num_splits < 1 || *num_splits > kMostSplits) {
    fail("num_splits is ", *num_splits, "; 1 to ", kMostSplits, " is accepted, or none");
  }
  return static_cast<int>(*num_splits);
}

PagedProblem validate_without_table(const TensorView& q, const CacheScale& q_scale,
                                    const PagedCache& cache,
                                    const std::optional<TensorView>& cu_seqlens_q,
                                    const TensorView* page_ids, const PagedOptions& options,
                                    const Result& out) {
  const Argument first = {"q", q};
  const Argument k = {"k_cache", cache.k};
  const Argument v = {"v_cache", cache.v};
  const Batching batching = {cu_seqlens_q.has_value()};
  batching.require_tensor(first, 4, kQueryAxes);
  const DType dtype = float_dtype(first, out.view);
  require_floats(first.name, dtype);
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
  AttentionProblem attention = validate(shape, dtype, options.attention, {k.name, v.name});
  require_few_rows(first, shape);
  if (const double probability = options.attention.dropout.probability; probability != 0)
    fail<Unsupported>("dropout_p is ", probability, "; on a paged cache only 0 is accepted");
  const int64_t requests =
      cu_seqlens_q ? count_sequences({"cu_seqlens_q", *cu_seqlens_q}) : shape.batch;
  add_head_tables(attention, options.attention, first, requests, "(heads,) or (requests, heads)");
  attention.scales = {e4m3_scales("q_scale", q_scale, first, shape.kv_heads, requests),
                      head_scales("k_scale", cache.k_scale, k, shape.kv_heads, requests),
                      head_scales("v_scale", cache.v_scale, v, shape.kv_heads, requests)};
  attention.e4m3 = q.dtype == DType::float8_e4m3fn;

  PagedProblem problem = {.attention = attention,
                          .requests = requests,
                          .q = queries,
                          .k = cache_in_place(k),
                          .v = cache_in_place(v),
                          .table = {.page_size = static_cast<int>(pool[1]),
                                    .pages = static_cast<int>(pool[0]),
                                    .most_keys = static_cast<int>(shape.keys)},
                          .num_splits = splits_of(options.num_splits),
                          .has_table = page_ids != nullptr};
  if (cu_seqlens_q) {
    problem.query_offsets = index_table({"cu_seqlens_q", *cu_seqlens_q}, first);
  }
  return problem;
}

void require_pages(const kernels::PageTable& table, int64_t row, kernels::Range keys,
                   const char* user) {
  if (keys.empty()) return;
  for (int page = keys.begin / table.page_size; page * table.page_size < keys.end; ++page) {
    const int64_t id = table.id(row, page);
    if (id < 0 || id >= table.pages) {
      fail("page_table[", row, ", ", page, "] is ", id, "; ", user, " needs that page, so only ",
           "ids from 0 to below the cache's ", table.pages, " pages are accepted");
    }
  }
}

int require_length(const kernels::PageTable& table, int64_t request) {
  const int64_t length = table.lengths[request];
  if (length < 0 || length > table.most_keys) {
    fail("kv_lens[", request, "] is ", length, "; 0 to ", table.most_keys,
         " is accepted, which is what a row of page_table has room for");
  }
  return static_cast<int>(length);
}

void check_slots(const TensorView& slots, int64_t pool, const Execution& execution) {
  if (!checks_values(slots.device, execution)) return;
  const HostCopy copy(slots, execution);
  const kernels::IndexTable table = last_axis(copy.view());
  for (int64_t token = 0; token < slots.shape[0]; ++token) {
    if (table[token] < -1 || table[token] >= pool) {
      fail("slots[", token, "] is ", table[token], "; slots from 0 to below the cache's ", pool,
           " are accepted, and -1 to skip the token");
    }
  }
}

void require_pool(Argument cache) {
  const int64_t pages = cache.view.shape[0];
  const int64_t page_size = cache.view.shape[1];
  if (page_size < 1 || page_size > kMostRows || pages > kMostPages / page_size) {
    fail(cache.name, " has ", pages, " pages of ", page_size,
         "; pages of 1 to 2^29, and fewer than 2^31 slots in all, are accepted");
  }
}

void check_requests(const PagedProblem& problem, const TensorView& page_table,
                    const TensorView& kv_lens, const std::optional<TensorView>& cu_seqlens_q,
                    const Execution& execution) {
  if (!checks_values(problem.q.device, execution)) return;
  const HostCopy ids(page_table, execution);
  const HostCopy lengths(kv_lens, execution);
  const HostCopy offsets(cu_seqlens_q.value_or(kAbsent), execution);
  const int64_t rows = problem.attention.shape.queries;
  require_rising({"cu_seqlens_q", offsets.view()}, rows);

  kernels::PageTable table = problem.table;
  table.ids.data = ids.view().data;
  table.lengths.data = lengths.view().data;
  const kernels::IndexTable starts = last_axis(offsets.view());
  for (int64_t request = 0; request < problem.requests; ++request) {
    const int64_t queries = cu_seqlens_q ? starts[request + 1] - starts[request] : rows;
    const int length = require_length(table, request);
    if (problem.mask.data != nullptr && queries > problem.mask.columns) {
      fail("mask has ", problem.mask.columns, " columns, and request ", request, " has ", queries,
           " queries; a column for each new token is accepted");
    }
    const auto band = kernels::Band::of(static_cast<int>(queries), length, problem.attention.reach);
    require_pages(table, request, band.keys_seen_by_any({0, band.queries}), "a query");
  }
}

void check_scales(const CacheScale& q_scale, const PagedCache& cache, const Execution& execution) {
  check_scale("q_scale", q_scale, execution);
  check_scale("k_scale", cache.k_scale, execution);
  check_scale("v_scale", cache.v_scale, execution);
}

PagedProblem PagedAttention::validate() {
  const Argument q = {"q", inputs.q};
  PagedProblem problem =
      validate_without_table(inputs.q, inputs.q_scale, inputs.cache, inputs.cu_seqlens_q,
                             &inputs.page_table, options, results.out);
  problem.table =
      page_table(inputs.page_table, inputs.kv_lens, problem.requests, inputs.cache.k, q);
  if (inputs.mask) {
    problem.mask = new_token_mask({"mask", *inputs.mask}, problem, q);
    problem.attention.reach = reach_of(false, options.attention.window);
  }
  results.expect(problem.attention.shape, batching(), q);
  return problem;
}

void PagedAttention::check_values(const PagedProblem& problem, const Execution& execution) const {
  check_requests(problem, inputs.page_table, inputs.kv_lens, inputs.cu_seqlens_q, execution);
  check_scales(inputs.q_scale, inputs.cache, execution);
}

std::string PagedAttention::describe(const PagedProblem& problem) {
  const AttentionProblem& attention = problem.attention;
  const AttentionShape& shape = attention.shape;
  std::string description =
      text("paged attention, ", attention.input_dtype(), ", ", problem.requests, " requests with ",
           shape.queries, problem.query_offsets ? " queries in all" : " queries each", " on up to ",
           shape.keys, " keys, heads ", shape.heads, "/", shape.kv_heads, ", dims ", shape.head_dim,
           "/", shape.value_dim, ", ", problem.k.dtype, " pages of ", problem.table.page_size);
  const auto [left, right] = attention.reach;
  constexpr int kUnbounded = kernels::Reach::kUnbounded;
  if (right < kUnbounded) description += right == 0 ? ", causal" : text(", right bound ", right);
  if (left < kUnbounded) description += text(", left bound ", left);
  description += describe_scores(attention);
  if (problem.mask.data != nullptr) description += ", mask";
  if (problem.num_splits > 0) description += text(", ", problem.num_splits, " splits");
  return description;
}

AppendProblem AppendKv::validate() const {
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

  return {.k = appended_rows(keys, tokens, kKeyAxes, k_cache,
                             head_scales("k_scale", cache.k_scale, k_cache, cache.k.shape[2])),
          .v = appended_rows(values, tokens, "(tokens, kv_heads, value_dim)", v_cache,
                             head_scales("v_scale", cache.v_scale, v_cache, cache.v.shape[2])),
          .slots = index_table(places, keys)};
}

void AppendKv::check_values(const AppendProblem& problem, const Execution& execution) const {
  check_slots(slots, problem.pages() * problem.page_size(), execution);
  check_scales(1.0F, cache, execution);
}

}  // namespace truetile::ops

namespace truetile {

void paged_attention(const PagedInputs& inputs, const AttentionOutputs& outputs,
                     const PagedOptions& options, const Execution& execution) {
  dispatch::run(ops::PagedAttention{inputs, options, ops::ForwardResults::of(outputs), true, true},
                execution);
}

AttentionShape paged_attention_shape(const PagedInputs& inputs, const PagedOptions& options) {
  return ops::PagedAttention{inputs, options}.validate().attention.shape;
}

Plan explain_paged_attention(const PagedInputs& inputs, const PagedOptions& options,
                             const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::PagedAttention{inputs, options}, target, settings);
}

void append_kv(const TensorView& k, const TensorView& v, const PagedCache& cache,
               const TensorView& slots, const Execution& execution) {
  dispatch::run(ops::AppendKv{k, v, cache, slots}, execution);
}

}  // namespace truetile
