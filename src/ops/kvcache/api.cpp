#include "ops/attention/api.hpp"

#include <array>
#include <limits>
#include <list>
#include <numeric>

#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cuda/kvcache.hpp"
#include "ops/host_copy.hpp"
#include "ops/kvcache/api.hpp"
#include "ops/paged/api.hpp"
#include "truetile/kvcache.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

constexpr Axes kNewKeyAxes = {"(requests, new, kv_heads, head_dim)",
                              "(total_new, kv_heads, head_dim)"};
constexpr Axes kNewValueAxes = {"(requests, new, kv_heads, value_dim)",
                                "(total_new, kv_heads, value_dim)"};

template <class Value>
const Value* given_length(const KvCacheInputs& inputs) {
  return inputs.cache_seqlens ? std::get_if<Value>(&*inputs.cache_seqlens) : nullptr;
}

const TensorView& or_absent(const TensorView* tensor) {
  return tensor != nullptr ? *tensor : kAbsent;
}

bool is_given(Argument tensor) { return &tensor.view != &kAbsent; }

// Rows with room for no key are a pool with no pages.
PagedCache as_pool(const KvCacheInputs& inputs) {
  PagedCache cache = inputs.cache;
  if (!inputs.page_table && cache.k.shape[1] == 0 && cache.v.shape[1] == 0 && cache.k.rank == 4 &&
      cache.v.rank == 4 && cache.k.shape[0] == cache.v.shape[0]) {
    cache.k.shape[0] = cache.v.shape[0] = 0;
    cache.k.shape[1] = cache.v.shape[1] = 1;
  }
  return cache;
}

class StepValidator {
 public:
  StepValidator(const KvCacheInputs& inputs, const PagedOptions& options)
      : inputs_(inputs), indices_(inputs), q_{"q", inputs.q} {
    problem.paged =
        validate_without_table(inputs.q, as_pool(inputs), inputs.cu_seqlens_q,
                               inputs.page_table ? &*inputs.page_table : nullptr, options);
    find_requests();
    problem.k.cache = problem.paged.k;
    problem.v.cache = problem.paged.v;
    if (inputs.appended) add_tokens(*inputs.appended);
    if (inputs.rotary) add_rotary(*inputs.rotary);
    find_common_length();
    lay_out_pages();
  }

  KvCacheProblem problem;

 private:
  kernels::IndexTable per_request(Argument values) const {
    if (!is_given(values)) return {};
    require_shape(values, {problem.paged.requests}, "(requests,)");
    return index_table(values, q_);
  }

  void find_requests() {
    const PagedProblem& paged = problem.paged;
    const Argument owner =
        inputs_.page_table ? indices_.page_table : Argument{"k_cache", inputs_.cache.k};
    const int64_t rows = owner.view.shape[0];
    if (!inputs_.cache_batch_idx && rows < paged.requests) {
      fail(owner.name, " has ", rows,
           " rows; without cache_batch_idx, at least one for each of the ", paged.requests,
           " requests is accepted");
    }
    kernels::CacheRequests& requests = problem.requests;
    requests = {.table = paged.table,
                .rows = static_cast<int>(std::min<int64_t>(rows, std::numeric_limits<int>::max())),
                .row_indices = per_request(indices_.rows),
                .left_pads = per_request(indices_.left_pads),
                .queries = {paged.query_offsets.value_or(kernels::IndexTable{}),
                            static_cast<int>(paged.attention.shape.queries)}};
    requests.table.lengths = per_request(indices_.lengths);
    if (inputs_.page_table) {
      requests.table.ids = index_table(owner, q_);
      requests.table.request_stride = owner.view.strides[0];
    }
  }

  void add_tokens(const NewTokens& tokens) {
    const PagedProblem& paged = problem.paged;
    const AttentionShape& shape = paged.attention.shape;
    const Batching batching = {tokens.cu_seqlens_k_new.has_value()};
    const Argument k = {"k", tokens.k};
    const Argument v = {"v", tokens.v};
    batching.require_tensor(k, 4, kNewKeyAxes);
    const int64_t count = batching.batched(tokens.k).shape[1];
    if (count > kMostRows) fail("k has ", count, " tokens; 0 to 2^29 are accepted");
    batching.require_shape(k, {paged.requests, count, shape.kv_heads, shape.head_dim}, kNewKeyAxes);
    batching.require_shape(v, {paged.requests, count, shape.kv_heads, shape.value_dim},
                           kNewValueAxes);
    for (const Argument& tensor : {k, v}) {
      require_same_dtype(tensor, q_);
      require_same_device(tensor, q_);
    }
    problem.k = {batching.batched(tokens.k), paged.k, paged.k_scale};
    problem.v = {batching.batched(tokens.v), paged.v, paged.v_scale};
    problem.requests.appended.tokens = static_cast<int>(count);
    if (batching.packed) {
      require_shape(indices_.new_offsets, {paged.requests + 1}, "(requests + 1,)");
      problem.requests.appended.offsets = index_table(indices_.new_offsets, q_);
    }
  }

  void add_rotary(const Rotary& rotary) {
    constexpr const char* kAxes = "(positions, rotary_dim / 2)";
    const AttentionProblem& attention = problem.paged.attention;
    if (!inputs_.appended)
      fail("rotary_cos is given without k and v; it is accepted only with them");
    require_tensor({"rotary_cos", rotary.cos}, 2, kAxes);
    const int64_t positions = rotary.cos.shape[0];
    const int64_t pairs = rotary.cos.shape[1];
    require_shape({"rotary_sin", rotary.sin}, {positions, pairs}, kAxes);
    if (pairs == 0 || pairs % kernels::kChunkColumns != 0 || pairs > attention.shape.head_dim / 2) {
      fail("rotary_cos has ", pairs,
           " columns; a positive multiple of 8 is accepted, up to half of ", "the head dim, ",
           attention.shape.head_dim);
    }
    problem.rotation = {head_table({"rotary_cos", rotary.cos}, q_),
                        head_table({"rotary_sin", rotary.sin}, q_), static_cast<int>(pairs),
                        rotary.interleaved};
    kernels::CacheRequests& requests = problem.requests;
    requests.starts = per_request(indices_.starts);
    requests.positions = static_cast<int>(std::min(positions, 2 * kMostRows));
    requests.queries_advance =
        std::min(attention.reach.left, attention.reach.right) < kernels::Reach::kUnbounded;
  }

  void find_common_length() {
    if (is_given(indices_.lengths)) return;
    kernels::CacheRequests& requests = problem.requests;
    const int64_t room = requests.table.most_keys;
    const int64_t* const length = given_length<int64_t>(inputs_);
    if (length == nullptr && requests.appended.tokens > 0) {
      fail("cache_seqlens is None, which stands for a full cache; with k and v, an integer or a ",
           "tensor that says where they go is accepted");
    }
    const int64_t added = requests.appended.ragged() ? 0 : requests.appended.tokens;
    if (length != nullptr && (*length < 0 || *length > room - added)) {
      fail("cache_seqlens is ", *length, "; 0 to ", room - added,
           " is accepted, since a request has ", "room for ", room, " keys and gets ", added,
           " new ones");
    }
    requests.common_length = static_cast<int>(length != nullptr ? *length : room);
  }

  void lay_out_pages() {
    kernels::PageTable& table = problem.paged.table;
    problem.seen = {.page_size = table.page_size};
    if (inputs_.cache_leftpad && table.pages > 0) {
      const auto units = as_pages_of_one(problem.paged.k);
      if (units != as_pages_of_one(problem.paged.v) || units.first < 0 || units.second < 0 ||
          problem.paged.k.shape[0] > std::numeric_limits<int>::max()) {
        fail<Unsupported>(
            "cache_leftpad is given, and the caches have strides ", strides_of(inputs_.cache.k),
            " and ", strides_of(inputs_.cache.v),
            "; with it, caches that are laid out alike are accepted, with no negative "
            "stride and under 2^31 rows of one head between their ends");
      }
      problem.seen = {.ids_per_page = static_cast<int>(units.first),
                      .ids_per_slot = static_cast<int>(units.second)};
      table.page_size = 1;
      table.pages = static_cast<int>(problem.paged.k.shape[0]);
    }
    problem.seen.width = kernels::ceil_div(table.most_keys, table.page_size);
    table.request_stride = problem.seen.width;
  }

  // Returns how many of the new pages lie between two old ones, and between two slots.
  static std::pair<int64_t, int64_t> as_pages_of_one(TensorView& cache) {
    const auto stride = [&](int axis) { return cache.shape[axis] > 1 ? cache.strides[axis] : 0; };
    const int64_t divisor = std::gcd(stride(0), stride(1));
    const int64_t unit = divisor > 0 ? divisor : cache.shape[3];
    const std::pair units = {stride(0) / unit, stride(1) / unit};
    cache.shape[0] = (cache.shape[0] - 1) * units.first + (cache.shape[1] - 1) * units.second + 1;
    cache.shape[1] = 1;
    cache.strides[0] = cache.strides[1] = unit;
    return units;
  }

  const KvCacheInputs& inputs_;
  StepIndices indices_;
  Argument q_;
};

}  // namespace

StepIndices::StepIndices(const KvCacheInputs& inputs)
    : lengths{"cache_seqlens", or_absent(given_length<TensorView>(inputs))},
      page_table(optional_argument("page_table", inputs.page_table)),
      rows(optional_argument("cache_batch_idx", inputs.cache_batch_idx)),
      left_pads(optional_argument("cache_leftpad", inputs.cache_leftpad)),
      query_offsets(optional_argument("cu_seqlens_q", inputs.cu_seqlens_q)),
      new_offsets(inputs.appended
                      ? optional_argument("cu_seqlens_k_new", inputs.appended->cu_seqlens_k_new)
                      : Argument{"cu_seqlens_k_new", kAbsent}),
      starts(inputs.rotary ? optional_argument("rotary_seqlens", inputs.rotary->starts)
                           : Argument{"rotary_seqlens", kAbsent}) {}

KvCacheProblem validate(const KvCacheInputs& inputs, const PagedOptions& options) {
  return StepValidator(inputs, options).problem;
}

AttentionOutputs validate(const AttentionOutputs& outputs, const AttentionShape& shape,
                          const KvCacheInputs& inputs, const PagedOptions& options) {
  const StepIndices indices(inputs);
  const Argument k_cache = {"k_cache", inputs.cache.k};
  const Argument v_cache = {"v_cache", inputs.cache.v};
  const std::array read = {Argument{"q", inputs.q},
                           Argument{"k", inputs.appended ? inputs.appended->k : kAbsent},
                           Argument{"v", inputs.appended ? inputs.appended->v : kAbsent},
                           Argument{"rotary_cos", inputs.rotary ? inputs.rotary->cos : kAbsent},
                           Argument{"rotary_sin", inputs.rotary ? inputs.rotary->sin : kAbsent},
                           indices.lengths,
                           indices.page_table,
                           indices.rows,
                           indices.left_pads,
                           indices.query_offsets,
                           indices.new_offsets,
                           indices.starts,
                           optional_argument("sinks", options.attention.sinks),
                           optional_argument("alibi_slopes", options.attention.alibi_slopes),
                           scale_argument("k_scale", inputs.cache.k_scale),
                           scale_argument("v_scale", inputs.cache.v_scale),
                           k_cache,
                           v_cache};
  if (inputs.appended)
    require_writable_caches(k_cache, v_cache, std::span(read).first(read.size() - 2));
  const Batching batching = {inputs.cu_seqlens_q.has_value()};
  validate(outputs, shape, batching, read);
  return {batching.batched(outputs.out), batching.batched(outputs.lse)};
}

namespace {

using kernels::CacheRequests;
using kernels::CacheStep;

[[noreturn]] void refuse(const CacheRequests& requests, int request, CacheStep::Fault fault) {
  const auto entry = [&](const char* name, const kernels::IndexTable& table, std::int64_t value) {
    return text(name, table.data != nullptr ? text("[", request, "]") : "", " is ", value);
  };
  const std::int64_t added = requests.appended.end(request) - requests.appended.begin(request);
  const std::string length =
      entry("cache_seqlens", requests.table.lengths, requests.length_of(request));
  if (fault == CacheStep::Fault::row) {
    fail(entry("cache_batch_idx", requests.row_indices, requests.row_of(request)),
         "; rows from 0 to below ", requests.rows, " are accepted");
  }
  if (fault == CacheStep::Fault::length) {
    fail(length, "; 0 to ", requests.table.most_keys - added,
         " is accepted, since the request has ", "room for ", requests.table.most_keys,
         " keys and gets ", added, " new ones");
  }
  if (fault == CacheStep::Fault::left_pad) {
    fail(entry("cache_leftpad", requests.left_pads, requests.left_pads[request]), "; 0 to the ",
         requests.length_of(request) + added, " keys of the request is accepted");
  }
  fail(requests.starts.data != nullptr
           ? entry("rotary_seqlens", requests.starts, requests.starts[request])
           : length,
       "; the request's positions start there, and only those of rotary_cos, 0 to below ",
       requests.positions, ", are accepted");
}

}  // namespace

void check_steps(const KvCacheProblem& problem, const KvCacheInputs& inputs,
                 const Execution& execution) {
  if (!checks_values(inputs.q.device, execution)) return;
  const StepIndices indices(inputs);
  CacheRequests requests = problem.requests;
  std::list<HostCopy> copies;
  const auto fetch = [&](Argument tensor, kernels::IndexTable& table) -> Argument {
    const TensorView& view = copies.emplace_back(tensor.view, execution).view();
    if (table.data != nullptr) table.data = view.data;
    return {tensor.name, view};
  };
  fetch(indices.lengths, requests.table.lengths);
  fetch(indices.page_table, requests.table.ids);
  fetch(indices.rows, requests.row_indices);
  fetch(indices.left_pads, requests.left_pads);
  fetch(indices.starts, requests.starts);
  require_rising(fetch(indices.query_offsets, requests.queries.offsets), requests.queries.tokens);
  require_rising(fetch(indices.new_offsets, requests.appended.offsets), requests.appended.tokens);

  for (int request = 0; request < problem.paged.requests; ++request) {
    const CacheStep step = requests.step_of(request);
    if (step.fault != CacheStep::Fault::none) refuse(requests, request, step.fault);
    if (!inputs.page_table) continue;
    const auto band =
        kernels::Band::of(step.queries.size(), step.keys.size(), problem.paged.attention.reach);
    const kernels::Range seen = band.keys_seen_by_any({0, band.queries});
    require_pages(requests.table, step.row,
                  {step.keys.begin + seen.begin, step.keys.begin + seen.end}, "a query");
    require_pages(requests.table, step.row, {step.first_new_key(), step.keys.end}, "a new token");
  }
}

}  // namespace truetile::ops

namespace truetile {

void kvcache_attention(const KvCacheInputs& inputs, const AttentionOutputs& outputs,
                       const PagedOptions& options, const Execution& execution) {
  const KvCacheProblem problem = ops::validate(inputs, options);
  const AttentionOutputs batched =
      ops::validate(outputs, problem.paged.attention.shape, inputs, options);
  ops::check_steps(problem, inputs, execution);
  ops::check_scales(inputs.cache, execution);
  if (inputs.q.device.is_cuda()) {
    cuda::kvcache_attention(problem, batched, execution);
  } else {
    in_default_float_mode([&] { cpu::kvcache_attention(problem, batched); });
  }
}

AttentionShape kvcache_attention_shape(const KvCacheInputs& inputs, const PagedOptions& options) {
  return ops::validate(inputs, options).paged.attention.shape;
}

}  // namespace truetile
