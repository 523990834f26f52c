#include "ops/kvcache/api.hpp"

#include <limits>
#include <list>
#include <numeric>

#include "base/text.hpp"
#include "dispatch/host_copy.hpp"

namespace truetile::ops {
namespace {

constexpr Axes kNewKeyAxes = {"(requests, new, kv_heads, head_dim)",
                              "(total_new, kv_heads, head_dim)"};
constexpr Axes kNewValueAxes = {"(requests, new, kv_heads, value_dim)",
                                "(total_new, kv_heads, value_dim)"};

template <class Value>
const Value* given_length(const KvCacheInputs& inputs) {
  return inputs.cache_seqlens ? std::get_if<Value>(&*inputs.cache_seqlens) : nullptr;
}

Argument lengths_of(const KvCacheInputs& inputs) {
  const auto* const lengths = given_length<TensorView>(inputs);
  return {"cache_seqlens", lengths != nullptr ? *lengths : kAbsent};
}

bool is_given(Argument tensor) { return &tensor.view != &kAbsent; }

// The first two come together or not at all, and the third only with them.
void require_together(Argument first, Argument second, Argument dependent) {
  const auto require = [](Argument given, Argument needed) {
    if (is_given(given) && !is_given(needed)) {
      fail(given.name, " is given without ", needed.name, "; it is accepted only with it");
    }
  };
  require(first, second);
  require(second, first);
  require(dependent, first);
}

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
  explicit StepValidator(const KvCacheAttention& op)
      : op_(op), inputs_(op.inputs), q_{"q", op.inputs.q} {
    const KvCacheInputs& inputs = op.inputs;
    const Argument k = optional_argument("k", op.k);
    const Argument v = optional_argument("v", op.v);
    const Argument new_offsets = optional_argument("cu_seqlens_k_new", op.cu_seqlens_k_new);
    const Argument cos = optional_argument("rotary_cos", op.rotary_cos);
    const Argument sin = optional_argument("rotary_sin", op.rotary_sin);
    const Argument starts = optional_argument("rotary_seqlens", op.rotary_seqlens);
    require_together(k, v, new_offsets);
    require_together(cos, sin, starts);
    problem.paged = validate_without_table(
        inputs.q, inputs.q_scale, as_pool(inputs), inputs.cu_seqlens_q,
        inputs.page_table ? &*inputs.page_table : nullptr, op.options, op.results.out);
    find_requests();
    problem.k.cache = problem.paged.k;
    problem.v.cache = problem.paged.v;
    if (op.k) add_tokens(k, v, new_offsets);
    if (op.rotary_cos) add_rotary(cos, sin, starts);
    find_common_length();
    lay_out_pages();
    problem.needs_step = op.k || inputs.cache_batch_idx || inputs.cache_leftpad;
    problem.paged.has_lengths = problem.needs_step || is_given(lengths_of(inputs));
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
    const Argument owner = inputs_.page_table ? Argument{"page_table", *inputs_.page_table}
                                              : Argument{"k_cache", inputs_.cache.k};
    const int64_t rows = owner.view.shape[0];
    if (!inputs_.cache_batch_idx && rows < paged.requests) {
      fail(owner.name, " has ", rows,
           " rows; without cache_batch_idx, at least one for each of the ", paged.requests,
           " requests is accepted");
    }
    kernels::CacheRequests& requests = problem.requests;
    requests = {
        .table = paged.table,
        .rows = static_cast<int>(std::min<int64_t>(rows, std::numeric_limits<int>::max())),
        .row_indices = per_request(optional_argument("cache_batch_idx", inputs_.cache_batch_idx)),
        .left_pads = per_request(optional_argument("cache_leftpad", inputs_.cache_leftpad)),
        .queries = {paged.query_offsets.value_or(kernels::IndexTable{}),
                    static_cast<int>(paged.attention.shape.queries)}};
    requests.table.lengths = per_request(lengths_of(inputs_));
    if (inputs_.page_table) {
      requests.table.ids = index_table(owner, q_);
      requests.table.request_stride = owner.view.strides[0];
    }
  }

  void add_tokens(Argument k, Argument v, Argument offsets) {
    const PagedProblem& paged = problem.paged;
    const AttentionShape& shape = paged.attention.shape;
    const Batching batching = {is_given(offsets)};
    batching.require_tensor(k, 4, kNewKeyAxes);
    const int64_t count = batching.batched(k.view).shape[1];
    if (count > kMostRows) fail("k has ", count, " tokens; 0 to 2^29 are accepted");
    batching.require_shape(k, {paged.requests, count, shape.kv_heads, shape.head_dim}, kNewKeyAxes);
    batching.require_shape(v, {paged.requests, count, shape.kv_heads, shape.value_dim},
                           kNewValueAxes);
    for (const Argument& tensor : {k, v}) {
      require_same_dtype(tensor, q_);
      require_same_device(tensor, q_);
    }
    // Codes have been divided already.
    const auto scales = paged.attention.e4m3 ? kernels::InputScales{} : paged.attention.scales;
    problem.k = {batching.batched(k.view), paged.k, scales.k};
    problem.v = {batching.batched(v.view), paged.v, scales.v};
    problem.requests.appended.tokens = static_cast<int>(count);
    if (batching.packed) {
      require_shape(offsets, {paged.requests + 1}, "(requests + 1,)");
      problem.requests.appended.offsets = index_table(offsets, q_);
    }
  }

  void add_rotary(Argument cos, Argument sin, Argument starts) {
    constexpr const char* kAxes = "(positions, rotary_dim / 2)";
    const AttentionProblem& attention = problem.paged.attention;
    if (!op_.k) fail("rotary_cos is given without k and v; it is accepted only with them");
    if (attention.e4m3)
      fail<Unsupported>(
          "rotary_cos is given, and q has dtype float8_e4m3fn; rotate q and k before they are "
          "quantised");
    require_tensor(cos, 2, kAxes);
    const int64_t positions = cos.view.shape[0];
    const int64_t pairs = cos.view.shape[1];
    require_shape(sin, {positions, pairs}, kAxes);
    if (pairs == 0 || pairs % kernels::kChunkColumns != 0 || pairs > attention.shape.head_dim / 2) {
      fail("rotary_cos has ", pairs,
           " columns; a positive multiple of 8 is accepted, up to half of ", "the head dim, ",
           attention.shape.head_dim);
    }
    problem.rotation = {head_table(cos, q_), head_table(sin, q_), static_cast<int>(pairs),
                        op_.rotary_interleaved};
    kernels::CacheRequests& requests = problem.requests;
    requests.starts = per_request(starts);
    requests.positions = static_cast<int>(std::min(positions, 2 * kMostRows));
    requests.queries_advance =
        std::min(attention.reach.left, attention.reach.right) < kernels::Reach::kUnbounded;
  }

  void find_common_length() {
    if (is_given(lengths_of(inputs_))) return;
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
    problem.seen.width = ceil_div(table.most_keys, table.page_size);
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

  const KvCacheAttention& op_;
  const KvCacheInputs& inputs_;
  Argument q_;
};

using kernels::CacheRequests;
using kernels::CacheStep;

[[noreturn]] void refuse(const CacheRequests& requests, int request, CacheStep::Fault fault) {
  const auto entry = [&](const char* name, const kernels::IndexTable& table, int64_t value) {
    return text(name, table.data != nullptr ? text("[", request, "]") : "", " is ", value);
  };
  const int64_t added = requests.appended.end(request) - requests.appended.begin(request);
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

KvCacheAttention operation_of(const KvCacheInputs& inputs, const PagedOptions& options) {
  KvCacheAttention op = {.inputs = inputs, .options = options, .quantized = true};
  if (const auto& tokens = inputs.appended) {
    op.k = tokens->k;
    op.v = tokens->v;
    op.cu_seqlens_k_new = tokens->cu_seqlens_k_new;
  }
  if (const auto& rotary = inputs.rotary) {
    op.rotary_cos = rotary->cos;
    op.rotary_sin = rotary->sin;
    op.rotary_interleaved = rotary->interleaved;
    op.rotary_seqlens = rotary->starts;
  }
  return op;
}

}  // namespace

KvCacheProblem KvCacheAttention::validate() {
  const StepValidator validator(*this);
  results.expect(validator.problem.paged.attention.shape, batching(), {"q", inputs.q});
  return validator.problem;
}

void KvCacheAttention::check_values(const KvCacheProblem& problem,
                                    const Execution& execution) const {
  if (!checks_values(inputs.q.device, execution)) return;
  CacheRequests requests = problem.requests;
  std::list<HostCopy> copies;
  const auto fetch = [&](const Tensor& tensor, kernels::IndexTable& table) {
    const TensorView& view = copies.emplace_back(tensor.value_or(kAbsent), execution).view();
    if (table.data != nullptr) table.data = view.data;
    return view;
  };
  fetch(lengths_of(inputs).view, requests.table.lengths);
  fetch(inputs.page_table, requests.table.ids);
  fetch(inputs.cache_batch_idx, requests.row_indices);
  fetch(inputs.cache_leftpad, requests.left_pads);
  fetch(rotary_seqlens, requests.starts);
  require_rising({"cu_seqlens_q", fetch(inputs.cu_seqlens_q, requests.queries.offsets)},
                 requests.queries.tokens);
  require_rising({"cu_seqlens_k_new", fetch(cu_seqlens_k_new, requests.appended.offsets)},
                 requests.appended.tokens);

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
  check_scales(inputs.q_scale, inputs.cache, execution);
}

}  // namespace truetile::ops

namespace truetile {

void kvcache_attention(const KvCacheInputs& inputs, const AttentionOutputs& outputs,
                       const PagedOptions& options, const Execution& execution) {
  ops::KvCacheAttention op = ops::operation_of(inputs, options);
  op.results = ops::ForwardResults::of(outputs);
  dispatch::run(op, execution);
}

AttentionShape kvcache_attention_shape(const KvCacheInputs& inputs, const PagedOptions& options) {
  return ops::operation_of(inputs, options).validate().paged.attention.shape;
}

Plan explain_kvcache_attention(const KvCacheInputs& inputs, const PagedOptions& options,
                               const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::operation_of(inputs, options), target, settings);
}

}  // namespace truetile
