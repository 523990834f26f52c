#include "ops/indexer/api.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "dispatch/host_copy.hpp"
#include "ops/sparse/formats.hpp"

namespace truetile::ops {
namespace {

void require_indexer_queries(Argument q) {
  require_tensor(q, 3, "(queries, heads, dim)");
  const auto& shape = q.view.shape;
  if (shape[0] > kMostRows) fail("q has ", shape[0], " queries; 0 to 2^29 are accepted");
  if (shape[1] < 1 || shape[1] > kernels::kIndexerHeads)
    fail("q has ", shape[1], " heads; 1 to ", kernels::kIndexerHeads, " are accepted");
  if (shape[2] < 1 || shape[2] > kernels::kIndexerDim || shape[2] % 16 != 0)
    fail("q has dim ", shape[2], "; multiples of 16 up to ", kernels::kIndexerDim, " are accepted");
}

// Sets the problem's keys and scales.
void add_indexed_keys(IndexerProblem& problem, const IndexerInputs& inputs, Argument q) {
  const Argument cache = {"k_cache", inputs.k_cache};
  const auto& shape = cache.view.shape;
  if (inputs.k_scales) {
    require_tensor(cache, 3, "(pages, page_size, dim)");
    require_layout(
        cache, {{shape[0], shape[1], q.view.shape[2]}, "(pages, page_size, dim)", cache.view.dtype},
        q);
    require_layout({"k_scales", *inputs.k_scales},
                   {{shape[0], shape[1]}, "(pages, page_size)", DType::float32}, q);
    require_pool(cache);
    problem.k = cache_in_place(cache);
    problem.scales = *inputs.k_scales;
  } else {
    const kernels::LatentCache both = latent_cache(cache, kIndexerFormat, q);
    problem.k = cache.view;
    problem.k.shape[2] = both.code_columns;
    problem.k.strides = {both.page_stride, both.slot_stride, 1};
    problem.scales = {shape[0] > 0 ? both.scales(0, 0) : nullptr,
                      DType::float32,
                      cache.view.device,
                      2,
                      {shape[0], shape[1]},
                      {both.page_stride / size_of(DType::float32), 1}};
  }
  problem.k.dtype = problem.q.dtype = DType::float8_e4m3fn;
}

kernels::IndexTable optional_indices(const char* name, const std::optional<TensorView>& indices,
                                     int64_t count, const char* axes, Argument q) {
  if (!indices) return {};
  require_shape({name, *indices}, {count}, axes);
  return index_table({name, *indices}, q);
}

void require_adjacent_columns(Argument rows) {
  if (rows.view.shape[1] > 1 && rows.view.shape[0] > 0 && rows.view.strides[1] != 1)
    fail(rows.name, " has strides ", strides_of(rows.view),
         "; only a last stride of 1 is accepted");
}

}  // namespace

IndexerProblem IndexerArguments::validate_inputs() const {
  const Argument q = {"q", inputs.q};
  require_indexer_queries(q);
  const int64_t queries = q.view.shape[0];
  require_layout({"weights", inputs.weights},
                 {{queries, q.view.shape[1]}, "(queries, heads)", DType::float32}, q);
  IndexerProblem problem = {q.view, inputs.weights};
  add_indexed_keys(problem, inputs, q);

  const TensorView& k = problem.k;
  kernels::QueryKeys& seen = problem.seen;
  const int64_t keys = inputs.page_table ? most_keys(*inputs.page_table, k) : k.shape[1];
  const char* const owner = inputs.page_table ? "page_table" : "k_cache";
  const int64_t requests = inputs.page_table.value_or(k).shape[0];
  if (keys > kMostIndexedKeys || requests > kMostRows) {
    fail(owner, " has room for ", requests, " requests of ", keys,
         " keys; up to 2^29 requests of 2^24 are accepted");
  }
  seen.requests = static_cast<int>(requests);
  seen.table = {.lengths = optional_indices("kv_lens", inputs.kv_lens, requests, "(requests,)", q),
                .page_size = static_cast<int>(k.shape[1]),
                .pages = static_cast<int>(k.shape[0]),
                .most_keys = static_cast<int>(keys)};
  if (inputs.page_table) {
    seen.table.ids = index_table({"page_table", *inputs.page_table}, q);
    seen.table.request_stride = inputs.page_table->strides[0];
  }
  seen.offsets =
      optional_indices("cu_seqlens_q", inputs.cu_seqlens_q, requests + 1, "(requests + 1,)", q);
  if (!inputs.cu_seqlens_q && queries > 0) {
    if (requests == 0 || queries % requests != 0) {
      fail("q has ", queries, " queries, and ", owner, " has ", requests,
           " requests; without cu_seqlens_q, each request must have the same number");
    }
    seen.queries = static_cast<int>(queries / requests);
  }
  seen.starts = optional_indices("starts", inputs.starts, queries, "(queries,)", q);
  seen.ends = optional_indices("ends", inputs.ends, queries, "(queries,)", q);
  return problem;
}

void IndexerArguments::check_values(const IndexerProblem& problem,
                                    const Execution& execution) const {
  if (!checks_values(inputs.q.device, execution)) return;
  kernels::QueryKeys seen = problem.seen;
  const HostCopy ids(inputs.page_table.value_or(kAbsent), execution);
  const HostCopy lengths(inputs.kv_lens.value_or(kAbsent), execution);
  const HostCopy offsets(inputs.cu_seqlens_q.value_or(kAbsent), execution);
  const HostCopy starts(inputs.starts.value_or(kAbsent), execution);
  const HostCopy ends(inputs.ends.value_or(kAbsent), execution);
  seen.table.ids.data = ids.view().data;
  seen.table.lengths.data = lengths.view().data;
  seen.offsets.data = offsets.view().data;
  seen.starts.data = starts.view().data;
  seen.ends.data = ends.view().data;
  require_rising({"cu_seqlens_q", offsets.view()}, problem.queries());
  for (int request = 0; inputs.kv_lens && request < seen.requests; ++request)
    require_length(seen.table, request);
  for (int query = 0; query < problem.queries(); ++query) {
    const kernels::SeenKeys own = seen.of(query);
    if (!own.intact) {
      fail("ends[", query, "] is ", seen.ends[query], "; at most the request's ", own.keys.end,
           " keys are accepted");
    }
    if (inputs.page_table) require_pages(seen.table, own.request, own.keys, "a query");
  }
}

std::string IndexerArguments::describe(const IndexerProblem& problem) {
  return text("indexer, ", problem.seen.requests, " requests with ", problem.queries(),
              " queries in all on up to ", problem.seen.table.most_keys, " keys, ",
              problem.q.shape[1], " heads, dim ", problem.q.shape[2], ", pages of ",
              problem.seen.table.page_size);
}

IndexerProblem SelectKeys::validate() {
  const IndexerProblem problem = validate_inputs();
  const Argument q = {"q", inputs.q};
  if (!options.top_k) fail("top_k is not given; 1 to 2^24 is accepted");
  const int64_t top_k = *options.top_k;
  if (top_k < 1 || top_k > kMostIndexedKeys) fail("top_k is ", top_k, "; 1 to 2^24 is accepted");
  out.expect({{problem.queries(), top_k}, "(queries, top_k)", DType::int32}, q);
  if (out.view) require_adjacent_columns(out.argument());
  lens.expect({{problem.queries()}, "(queries,)", DType::int32, true}, q);
  return problem;
}

IndexerProblem ScoreKeys::validate() const {
  constexpr const char* kAxes = "(queries, columns)";
  const IndexerProblem problem = validate_inputs();
  const Argument rows = {"scores", scores.out};
  require_tensor(rows, 2, kAxes);
  require_layout(
      rows, {{problem.queries(), std::min(rows.view.shape[1], kMostRows)}, kAxes, DType::float32},
      {"q", inputs.q});
  require_adjacent_columns(rows);
  return problem;
}

}  // namespace truetile::ops

namespace truetile {

void select_keys(const IndexerInputs& inputs, const TensorView& out,
                 const std::optional<TensorView>& lens, const SelectOptions& options,
                 const Execution& execution) {
  ops::SelectKeys call = {{inputs}, options};
  call.out.view = out;
  call.lens.view = lens;
  dispatch::run(call, execution);
}

Plan explain_select_keys(const IndexerInputs& inputs, const SelectOptions& options,
                         const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::SelectKeys{{inputs}, options}, target, settings);
}

}  // namespace truetile
