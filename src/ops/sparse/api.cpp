#include "ops/sparse/api.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "dispatch/host_copy.hpp"
#include "ops/sparse/formats.hpp"

namespace truetile {

MlaProblem sparse_problem(const TensorView& q, const TensorView& indices, const SparseKeys& keys,
                          double scale) {
  const int64_t dim = q.shape[2];
  const int64_t top_k = indices.shape[1];
  TensorView latent = ops::with_axis(q, 1);
  latent.shape[3] = kMlaLatentDim;
  TensorView rotary = latent;
  if (dim > kMlaLatentDim && q.size() > 0) {
    rotary.shape[3] = dim - kMlaLatentDim;
    rotary.data = static_cast<char*>(q.data) + kMlaLatentDim * q.strides[2] * size_of(q.dtype);
  }
  const AttentionShape shape = {q.shape[0], 1, top_k, q.shape[1], 1, dim, kMlaLatentDim};
  return {{.attention = ops::with_options(shape, q.dtype, {.scale = scale}),
           .requests = q.shape[0],
           .q = latent,
           .table = {.ids = ops::last_axis(indices),
                     .request_stride = indices.strides[0],
                     .pages = 1,
                     .most_keys = static_cast<int>(top_k)},
           .has_lengths = false},
          rotary,
          keys};
}

AttentionOutputs sparse_outputs(const TensorView& out, const std::optional<TensorView>& lse) {
  AttentionOutputs views = {ops::with_axis(out, 1)};
  if (lse) {
    views.lse = ops::with_axis(*lse, 2);
    std::swap(views.lse->shape[0], views.lse->shape[1]);
    std::swap(views.lse->strides[0], views.lse->strides[1]);
  }
  return views;
}

}  // namespace truetile

namespace truetile::ops {

MlaProblem SparseAttention::validate() {
  constexpr const char* kIndexAxes = "(queries, top_k)";
  const Argument q = {"q", inputs.q};
  const Argument indices = {"indices", inputs.indices};
  require_tensor(q, 3, "(queries, heads, 576 or 512)");
  require_floats(q.name, q.view.dtype);
  const int64_t queries = q.view.shape[0];
  const int64_t heads = q.view.shape[1];
  if (const int64_t dim = q.view.shape[2];
      dim != kMlaLatentDim && dim != kMlaLatentDim + kMlaRopeDim)
    fail("q has dim ", dim, "; 576 and 512 are accepted");
  if (heads < 1 || heads > kMostRows) fail("q has ", heads, " heads; 1 to 2^29 are accepted");
  require_few_rows(q, {.batch = queries, .queries = 1, .heads = heads});
  TensorView whole = q.view;  // with the shape of both parts
  if (inputs.q_pe) {
    require_shape(q, {queries, heads, kMlaLatentDim}, "(queries, heads, 512) beside q_pe");
    require_layout({"q_pe", *inputs.q_pe}, {{queries, heads, kMlaRopeDim}, "(queries, heads, 64)"},
                   q);
    whole.shape[2] += kMlaRopeDim;
  }
  SparseKeys keys = {
      latent_cache({"kv_cache", inputs.kv_cache.data}, inputs.kv_cache.format, {"q", whole})};
  if (inputs.kv_cache.format && q.view.dtype == DType::float16)
    fail("q has dtype float16; an FP8 cache holds bfloat16 values, so q must be bfloat16 too");
  require_tensor(indices, 2, kIndexAxes);
  require_shape(indices, {queries, indices.view.shape[1]}, kIndexAxes);
  index_table(indices, q);
  if (indices.view.shape[1] > kMostRows)
    fail("indices has ", indices.view.shape[1], " columns; 0 to 2^29 are accepted");
  const Layout lse = {{heads, queries}, "(heads, queries)", DType::float32, true};
  if (maxima) {
    require_layout({"maxima", *maxima}, lse, q);
    keys.maxima = static_cast<float*>(maxima->data);
    keys.skips_outside = true;
  }

  MlaProblem problem = sparse_problem(whole, indices.view, keys, required_scale(options));
  if (inputs.q_pe) problem.q_pe = with_axis(*inputs.q_pe, 1);
  problem.num_splits = splits_of(options.num_splits);
  add_head_tables(problem.attention, {.sinks = inputs.sinks}, q, queries, "");
  if (inputs.index_lens) {
    const Argument lengths = {"index_lens", *inputs.index_lens};
    require_shape(lengths, {queries}, "(queries,)");
    problem.table.lengths = index_table(lengths, q);
    problem.has_lengths = true;
  }
  results.out.expect({{queries, heads, kMlaLatentDim}, "(queries, heads, 512)"}, q);
  results.lse.expect(lse, q);
  return problem;
}

void SparseAttention::check_values(const MlaProblem& problem, const Execution& execution) const {
  if (!inputs.index_lens || !checks_values(inputs.q.device, execution)) return;
  const HostCopy copy(*inputs.index_lens, execution);
  const kernels::IndexTable lengths = last_axis(copy.view());
  for (int64_t query = 0; query < problem.requests; ++query) {
    if (lengths[query] < 0 || lengths[query] > problem.table.most_keys) {
      fail("index_lens[", query, "] is ", lengths[query], "; 0 to ", problem.table.most_keys,
           " is accepted, which is what a row of indices has room for");
    }
  }
}

std::string SparseAttention::describe(const MlaProblem& problem) {
  const AttentionShape& shape = problem.attention.shape;
  return text("sparse attention, ", problem.attention.dtype, ", ", problem.requests,
              " queries on up to ", shape.keys, " keys each, ", shape.heads, " heads, dim ",
              shape.head_dim, problem.has_fp8_cache() ? ", FP8 cache" : "",
              problem.num_splits > 0 ? text(", ", problem.num_splits, " splits") : "");
}

AppendLatentProblem AppendLatent::validate() const {
  const Argument rows = {"kv", kv};
  const Argument places = {"slots", slots};
  require_tensor(rows, 2, "(tokens, dim)");
  require_floats(rows.name, kv.dtype);
  if (kv.shape[0] > kMostRows) fail("kv has ", kv.shape[0], " tokens; 0 to 2^29 are accepted");
  constexpr int64_t kMostColumns = 1 << 16;
  if (const int64_t dim = kv.shape[1]; dim < 8 || dim % 8 != 0 || dim > kMostColumns)
    fail("kv has dim ", dim, "; multiples of 8 from 8 to 2^16 are accepted");
  require_shape(places, {kv.shape[0]}, "(tokens,)");
  return {with_axis(with_axis(kv, 1), 0),
          latent_cache({"kv_cache", cache.data}, cache.format, rows), index_table(places, rows)};
}

}  // namespace truetile::ops

namespace truetile {

void sparse_attention(const SparseInputs& inputs, const AttentionOutputs& outputs,
                      const MlaOptions& options, const Execution& execution) {
  dispatch::run(ops::SparseAttention{inputs, options, ops::ForwardResults::of(outputs)}, execution);
}

Plan explain_sparse_attention(const SparseInputs& inputs, const MlaOptions& options,
                              const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::SparseAttention{inputs, options}, target, settings);
}

void append_latent(const TensorView& kv, const LatentCache& cache, const TensorView& slots,
                   const Execution& execution) {
  dispatch::run(ops::AppendLatent{kv, cache, slots}, execution);
}

}  // namespace truetile
