#include "ops/attention/api.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/checked.hpp"
#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cpu/elements.hpp"
#include "cuda/append_kv.hpp"
#include "cuda/paged_attention.hpp"
#include "ops/host_copy.hpp"
#include "ops/paged/api.hpp"
#include "truetile/paged.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

constexpr int64_t kMostPages = std::numeric_limits<int>::max();
constexpr int kRowAlignment = 16;  // in bytes, on a GPU

constexpr const char* kTableAxes = "(requests, max_pages)";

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

}  // namespace

void require_cache(Argument cache, Argument first) {
  const auto& [name, view] = cache;
  if (view.shape[0] > kMostPages)
    fail(name, " has ", view.shape[0], " pages; 0 to 2^31 - 1 are accepted");
  if (view.shape[1] < 1 || view.shape[1] > kMostRows) {
    fail(name, " has page size ", view.shape[1], "; 1 to 2^29 is accepted");
  }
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

Argument scale_argument(const char* name, const CacheScale& scale) {
  const auto* const tensor = std::get_if<TensorView>(&scale);
  return {name, tensor != nullptr ? *tensor : kAbsent};
}

kernels::CacheFactor cache_factor(const char* name, const CacheScale& scale, Argument cache) {
  const auto* const constant = std::get_if<float>(&scale);
  if (constant == nullptr) return {.table = head_table(scale_argument(name, scale), cache)};
  if (!(*constant > 0 && std::isfinite(*constant))) {
    fail(name, " is ", *constant, "; a positive, finite float32 is accepted");
  }
  return {.constant = *constant};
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

namespace {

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

namespace {

void check_request(const kernels::PageTable& table, int64_t request, int64_t queries,
                   kernels::Reach reach) {
  const int64_t length = table.lengths[request];
  if (length < 0 || length > table.most_keys) {
    fail("kv_lens[", request, "] is ", length, "; 0 to ", table.most_keys,
         " is accepted, which is what a row of page_table has room for");
  }
  const auto band = kernels::Band::of(static_cast<int>(queries), static_cast<int>(length), reach);
  require_pages(table, request, band.keys_seen_by_any({0, band.queries}), "a query");
}

}  // namespace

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
    check_request(table, request, queries, problem.attention.reach);
  }
}

void check_slots(const TensorView& slots, const PagedCache& cache, const Execution& execution) {
  if (!checks_values(slots.device, execution)) return;
  const HostCopy copy(slots, execution);
  const kernels::IndexTable table = last_axis(copy.view());
  const int64_t pool = cache.k.shape[0] * cache.k.shape[1];
  for (int64_t token = 0; token < slots.shape[0]; ++token) {
    if (table[token] < -1 || table[token] >= pool) {
      fail("slots[", token, "] is ", table[token], "; slots from 0 to below the cache's ", pool,
           " are accepted, and -1 to skip the token");
    }
  }
}

void check_scale(const char* name, const CacheScale& scale, const Execution& execution) {
  const auto* const tensor = std::get_if<TensorView>(&scale);
  if (tensor == nullptr || !checks_values(tensor->device, execution)) return;
  const HostCopy copy(*tensor, execution);
  const Argument scales = {name, copy.view()};
  const kernels::HeadTable table = head_table(scales, scales);
  const int64_t heads = tensor->size() > 1 ? tensor->shape[tensor->rank - 1] : 1;
  for (int64_t index = 0; index < tensor->size(); ++index) {
    const float value = cpu::lookup(table, index / heads, index % heads);
    if (value > 0 && std::isfinite(value)) continue;
    const std::string request = tensor->rank == 2 ? text(index / heads, ", ") : "";
    fail(name, tensor->size() > 1 ? text("[", request, index % heads, "]") : "", " is ", value,
         "; a positive, finite number is accepted");
  }
}

void check_scales(const PagedCache& cache, const Execution& execution) {
  check_scale("k_scale", cache.k_scale, execution);
  check_scale("v_scale", cache.v_scale, execution);
}

}  // namespace truetile::ops

namespace truetile {

void paged_attention(const PagedInputs& inputs, const AttentionOutputs& outputs,
                     const PagedOptions& options, const Execution& execution) {
  const PagedProblem problem = ops::validate(inputs, options);
  const AttentionOutputs batched = ops::validate(outputs, problem.attention.shape, inputs, options);
  ops::check_requests(problem, inputs.page_table, inputs.kv_lens, inputs.cu_seqlens_q, execution);
  ops::check_scales(inputs.cache, execution);
  if (inputs.q.device.is_cuda()) {
    cuda::paged_attention(problem, batched, execution);
  } else {
    in_default_float_mode([&] { cpu::paged_attention(problem, batched); });
  }
}

AttentionShape paged_attention_shape(const PagedInputs& inputs, const PagedOptions& options) {
  return ops::validate(inputs, options).attention.shape;
}

void append_kv(const TensorView& k, const TensorView& v, const PagedCache& cache,
               const TensorView& slots, const Execution& execution) {
  const AppendProblem problem = ops::validate_append(k, v, cache, slots);
  ops::check_slots(slots, cache, execution);
  ops::check_scales(cache, execution);
  if (k.device.is_cuda()) {
    cuda::append_kv(problem, execution);
  } else {
    in_default_float_mode([&] { cpu::append_kv(problem); });
  }
}

}  // namespace truetile
