#include "ops/attention/api.hpp"

#include <algorithm>
#include <array>

#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cuda/mla_decode.hpp"
#include "ops/mla/api.hpp"
#include "ops/paged/api.hpp"
#include "truetile/mla.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

constexpr int64_t kKeyDim = kMlaLatentDim + kMlaRopeDim;

bool has_query_axis(const MlaInputs& inputs) { return inputs.q_nope.rank == 4; }

// Inserts an axis of size 1, with the stride that it has in a contiguous tensor.
TensorView with_axis(TensorView view, int axis) {
  const int64_t stride = axis < view.rank ? view.shape[axis] * view.strides[axis] : 1;
  std::shift_right(view.shape.begin() + axis, view.shape.end(), 1);
  std::shift_right(view.strides.begin() + axis, view.strides.end(), 1);
  view.shape[axis] = 1;
  view.strides[axis] = stride;
  ++view.rank;
  return view;
}

TensorView with_query_axis(const TensorView& rows) {
  return rows.rank == 4 ? rows : with_axis(rows, 1);
}

// `tensor` has a row of `dim` columns for each row of q_nope.
void require_rows(Argument tensor, int64_t dim, const MlaInputs& inputs) {
  const Argument q = {"q_nope", inputs.q_nope};
  const bool latent = dim == kMlaLatentDim;
  const auto& size = q.view.shape;
  if (has_query_axis(inputs)) {
    require_shape(tensor, {size[0], size[1], size[2], dim},
                  latent ? "(requests, queries, heads, 512)" : "(requests, queries, heads, 64)");
  } else {
    require_shape(tensor, {size[0], size[1], dim},
                  latent ? "(requests, heads, 512)" : "(requests, heads, 64)");
  }
  require_same_dtype(tensor, q);
  require_same_device(tensor, q);
}

void require_queries(const MlaInputs& inputs) {
  const Argument q = {"q_nope", inputs.q_nope};
  require_tensor(q, has_query_axis(inputs) ? 4 : 3,
                 "(requests, heads, 512) or (requests, queries, heads, 512)");
  require_floats(q.name, q.view.dtype);
  require_rows(q, kMlaLatentDim, inputs);
  require_rows({"q_pe", inputs.q_pe}, kMlaRopeDim, inputs);
  const TensorView rows = with_query_axis(q.view);
  if (rows.shape[1] > kMostRows) {
    fail("q_nope has ", rows.shape[1], " queries; 0 to 2^29 are accepted");
  }
  if (rows.shape[2] < 1 || rows.shape[2] > kMostRows) {
    fail("q_nope has ", rows.shape[2], " heads; 1 to 2^29 are accepted");
  }
}

kernels::CacheFactor kv_factor(const CacheScale& scale, Argument cache) {
  if (const auto* const tensor = std::get_if<TensorView>(&scale)) {
    require_one_element({"kv_scale", *tensor});
  }
  return cache_factor("kv_scale", scale, cache);
}

}  // namespace

MlaProblem validate(const MlaInputs& inputs, const MlaOptions& options) {
  constexpr const char* kCacheAxes = "(pages, page_size, 576)";
  const Argument q = {"q_nope", inputs.q_nope};
  const Argument cache = {"kv_cache", inputs.kv_cache};
  require_queries(inputs);
  require_tensor(cache, 3, kCacheAxes);
  require_shape(cache, {cache.view.shape[0], cache.view.shape[1], kKeyDim}, kCacheAxes);
  require_cache(cache, q);
  if (!options.scale) {
    fail("scale is not given; a number is required, since a model's scale does not follow from ",
         "the dims of its cache");
  }

  const TensorView queries = with_query_axis(q.view);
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
  const kernels::CacheFactor factor = kv_factor(inputs.kv_scale, cache);
  return {{.attention = with_options(shape, q.view.dtype, {.causal = true, .scale = options.scale}),
           .requests = shape.batch,
           .q = queries,
           .k = keys,
           .v = values,
           .table = page_table(inputs.page_table, inputs.kv_lens, shape.batch, cache.view, q),
           .k_scale = factor,
           .v_scale = factor,
           .num_splits = splits_of(options.num_splits)},
          with_query_axis(inputs.q_pe)};
}

AttentionOutputs validate(const AttentionOutputs& outputs, const AttentionShape& shape,
                          const MlaInputs& inputs) {
  const Argument out = {"out", outputs.out};
  const Argument lse = optional_argument("lse", outputs.lse);
  require_rows(out, kMlaLatentDim, inputs);
  AttentionOutputs views = {with_query_axis(outputs.out), outputs.lse};
  if (outputs.lse) {
    if (has_query_axis(inputs)) {
      require_shape(lse, {shape.batch, shape.heads, shape.queries}, "(requests, heads, queries)");
    } else {
      require_shape(lse, {shape.batch, shape.heads}, "(requests, heads)");
      views.lse = with_axis(lse.view, 2);
    }
    require_float32(lse);
    require_contiguous(lse);
  }
  const std::array read = {
      Argument{"q_nope", inputs.q_nope},     Argument{"q_pe", inputs.q_pe},
      Argument{"kv_cache", inputs.kv_cache}, Argument{"page_table", inputs.page_table},
      Argument{"kv_lens", inputs.kv_lens},   scale_argument("kv_scale", inputs.kv_scale)};
  require_own_memory(std::array{out, lse}, read);
  return views;
}

}  // namespace truetile::ops

namespace truetile {

void mla_decode(const MlaInputs& inputs, const AttentionOutputs& outputs, const MlaOptions& options,
                const Execution& execution) {
  const MlaProblem problem = ops::validate(inputs, options);
  if (outputs.residual) fail("residual is given; it is accepted only where there is a backward");
  const AttentionOutputs views = ops::validate(outputs, problem.attention.shape, inputs);
  ops::check_requests(problem, inputs.page_table, inputs.kv_lens, std::nullopt, execution);
  ops::check_scale("kv_scale", inputs.kv_scale, execution);
  if (inputs.q_nope.device.is_cuda()) {
    cuda::mla_decode(problem, views, execution);
  } else {
    in_default_float_mode([&] { cpu::mla_decode(problem, views); });
  }
}

AttentionShape mla_decode_shape(const MlaInputs& inputs, const MlaOptions& options) {
  return ops::validate(inputs, options).attention.shape;
}

}  // namespace truetile
