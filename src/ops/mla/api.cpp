#include "ops/mla/api.hpp"

#include "base/text.hpp"

namespace truetile::ops {
namespace {

constexpr int64_t kKeyDim = kMlaLatentDim + kMlaRopeDim;

bool has_query_axis(const MlaInputs& inputs) {
  return inputs.q_nope.rank == 4 && !inputs.cu_seqlens_q;
}

// As (requests, queries, heads, dim). Packed queries are a batch of one.
TensorView with_four_axes(const TensorView& rows, const MlaInputs& inputs) {
  return rows.rank == 4 ? rows : with_axis(rows, inputs.cu_seqlens_q ? 0 : 1);
}

// Of a tensor that has `dim` columns for each row of q_nope.
Layout rows_of(int64_t dim, const MlaInputs& inputs) {
  const bool latent = dim == kMlaLatentDim;
  Shape shape(shape_of(inputs.q_nope));
  shape.from_end(0) = dim;
  if (inputs.cu_seqlens_q)
    return {shape, latent ? "(total_queries, heads, 512)" : "(total_queries, heads, 64)"};
  if (has_query_axis(inputs)) {
    return {shape, latent ? "(requests, queries, heads, 512)" : "(requests, queries, heads, 64)"};
  }
  return {shape, latent ? "(requests, heads, 512)" : "(requests, heads, 64)"};
}

void require_queries(const MlaInputs& inputs) {
  const Argument q = {"q_nope", inputs.q_nope};
  require_tensor(q, has_query_axis(inputs) ? 4 : 3,
                 inputs.cu_seqlens_q ? "(total_queries, heads, 512)"
                                     : "(requests, heads, 512) or (requests, queries, heads, 512)");
  require_floats(q.name, q.view.dtype);
  require_layout(q, rows_of(kMlaLatentDim, inputs), q);
  require_layout({"q_pe", inputs.q_pe}, rows_of(kMlaRopeDim, inputs), q);
  const TensorView rows = with_four_axes(q.view, inputs);
  if (rows.shape[1] > kMostRows) {
    fail("q_nope has ", rows.shape[1], " queries; 0 to 2^29 are accepted");
  }
  if (rows.shape[2] < 1 || rows.shape[2] > kMostRows) {
    fail("q_nope has ", rows.shape[2], " heads; 1 to 2^29 are accepted");
  }
}

}  // namespace

double required_scale(const MlaOptions& options) {
  if (options.scale) return *options.scale;
  fail("scale is not given; a number is required, since a model's scale does not follow from ",
       "the dims of its cache");
}

MlaProblem MlaDecode::validate() {
  constexpr const char* kCacheAxes = "(pages, page_size, 576)";
  const Argument q = {"q_nope", inputs.q_nope};
  const Argument cache = {"kv_cache", inputs.kv_cache};
  require_queries(inputs);
  require_tensor(cache, 3, kCacheAxes);
  require_shape(cache, {cache.view.shape[0], cache.view.shape[1], kKeyDim}, kCacheAxes);
  require_cache(cache, q);
  const double scale = required_scale(options);

  const TensorView queries = with_four_axes(q.view, inputs);
  const AttentionShape shape = {.batch = queries.shape[0],
                                .queries = queries.shape[1],
                                .keys = most_keys(inputs.page_table, cache.view),
                                .heads = queries.shape[2],
                                .kv_heads = 1,
                                .head_dim = kKeyDim,
                                .value_dim = kMlaLatentDim};
  require_few_rows(q, shape);
  const TensorView keys = with_axis(cache_in_place(cache), 2);
  TensorView values = keys;
  values.shape[3] = kMlaLatentDim;
  if (const auto* const tensor = std::get_if<TensorView>(&inputs.kv_scale))
    require_one_element({"kv_scale", *tensor});
  const kernels::HeadScale factor = head_scale("kv_scale", inputs.kv_scale, cache);
  const std::optional<TensorView>& offsets = inputs.cu_seqlens_q;
  const int64_t requests = offsets ? count_sequences({"cu_seqlens_q", *offsets}) : shape.batch;
  MlaProblem problem = {
      {.attention = with_options(shape, q.view.dtype, {.causal = true, .scale = scale}),
       .requests = requests,
       .q = queries,
       .k = keys,
       .v = values,
       .table = page_table(inputs.page_table, inputs.kv_lens, requests, cache.view, q),
       .num_splits = splits_of(options.num_splits)},
      with_four_axes(inputs.q_pe, inputs)};
  problem.attention.scales = {.k = factor, .v = factor};
  if (offsets) problem.query_offsets = index_table({"cu_seqlens_q", *offsets}, q);
  results.out.expect(rows_of(kMlaLatentDim, inputs), q);
  const Layout with_queries = {{shape.batch, shape.heads, shape.queries},
                               "(requests, heads, queries)",
                               DType::float32,
                               true};
  const Layout without = {{shape.batch, shape.heads}, "(requests, heads)", DType::float32, true};
  const Layout of_packed = {
      {shape.heads, shape.queries}, "(heads, total_queries)", DType::float32, true};
  results.lse.expect(offsets ? of_packed : has_query_axis(inputs) ? with_queries : without, q);
  return problem;
}

AttentionOutputs MlaDecode::outputs() const {
  AttentionOutputs views = {with_four_axes(results.out.argument().view, inputs), results.lse.view};
  if (views.lse && !has_query_axis(inputs))
    views.lse = with_axis(*views.lse, inputs.cu_seqlens_q ? 0 : 2);
  return views;
}

void MlaDecode::check_values(const MlaProblem& problem, const Execution& execution) const {
  check_requests(problem, inputs.page_table, inputs.kv_lens, inputs.cu_seqlens_q, execution);
  check_scale("kv_scale", inputs.kv_scale, execution);
}

std::string MlaDecode::describe(const MlaProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  return text("MLA decode, ", problem.attention.dtype, ", ", problem.requests, " requests with ",
              shape.queries, problem.query_offsets ? " queries in all" : " queries each",
              " on up to ", shape.keys, " keys, ", shape.heads, " heads, ", problem.k.dtype,
              " pages of ", problem.table.page_size,
              problem.num_splits > 0 ? text(", ", problem.num_splits, " splits") : "");
}

}  // namespace truetile::ops

namespace truetile {

void mla_decode(const MlaInputs& inputs, const AttentionOutputs& outputs, const MlaOptions& options,
                const Execution& execution) {
  dispatch::run(ops::MlaDecode{inputs, options, ops::ForwardResults::of(outputs)}, execution);
}

AttentionShape mla_decode_shape(const MlaInputs& inputs, const MlaOptions& options) {
  return ops::MlaDecode{inputs, options}.validate().attention.shape;
}

Plan explain_mla_decode(const MlaInputs& inputs, const MlaOptions& options,
                        const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::MlaDecode{inputs, options}, target, settings);
}

}  // namespace truetile
