#include "ops/attention_arguments.hpp"

#include <cmath>

#include "base/text.hpp"
#include "ops/checks.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

constexpr int64_t kMaxLength = 1 << 29;
constexpr int64_t kMaxHeadDim = 256;

// Keep every factor that kernels derive from these, such as scale / softcap, finite in float32.
constexpr double kLargestFactor = 1e18;
constexpr double kSmallestSoftcap = 1e-18;

void require_head_dim(const char* name, int64_t dim) {
  if (dim < 8 || dim > kMaxHeadDim || dim % 8 != 0) {
    fail(name, " has head dim ", dim, "; multiples of 8 from 8 to ", kMaxHeadDim, " are accepted");
  }
}

void require_length(const char* name, int64_t length) {
  if (length < 0 || length > kMaxLength) {
    fail(name, " has length ", length, "; 0 to 2^29 is accepted");
  }
}

void require_sizes(const AttentionShape& shape) {
  if (shape.batch < 0) fail("q has batch ", shape.batch, "; 0 or more is accepted");
  require_length("q", shape.queries);
  require_length("k", shape.keys);
  require_head_dim("q", shape.head_dim);
  require_head_dim("v", shape.value_dim);
  if (shape.heads < 1 || shape.kv_heads < 1 || shape.heads % shape.kv_heads != 0) {
    fail("q has ", shape.heads, " heads and k has ", shape.kv_heads,
         "; q's must be a positive multiple of k's");
  }
}

void require_options(const AttentionOptions& options) {
  const auto [left, right] = options.window;
  if (left < Window::kUnbounded || right < Window::kUnbounded) {
    fail("window is (", left, ", ", right, "); each bound must be 0 or more, or -1 for unbounded");
  }
  if (const double scale = options.scale.value_or(1); !(std::abs(scale) <= kLargestFactor)) {
    fail("scale is ", scale, "; a number between -1e18 and 1e18 is accepted");
  }
  if (const double cap = options.softcap.value_or(0);
      cap != 0 && !(cap >= kSmallestSoftcap && cap <= kLargestFactor)) {
    fail("softcap is ", cap, "; a number between 1e-18 and 1e18 is accepted, or 0 for none");
  }
}

kernels::HeadTable head_table(Argument table, Argument q) {
  require_same_device(table, q);
  const TensorView& view = table.view;
  return {.data = view.data,
          .batch_stride = view.rank == 2 ? view.strides[0] : 0,
          .head_stride = view.strides[view.rank - 1],
          .element = element_of(view.dtype)};
}

}  // namespace

AttentionProblem validate(const AttentionShape& shape, DType dtype,
                          const AttentionOptions& options) {
  require_sizes(shape);
  require_options(options);
  const double default_scale = 1 / std::sqrt(static_cast<double>(shape.head_dim));
  return {.shape = shape,
          .dtype = dtype,
          .band = make_band(shape, options.causal, options.window),
          .scale = static_cast<float>(options.scale.value_or(default_scale)),
          .softcap = static_cast<float>(options.softcap.value_or(0)),
          .reach = reach_of(options.causal, options.window),
          .deterministic = options.deterministic};
}

AttentionProblem validate(const AttentionInputs& inputs, const AttentionOptions& options) {
  const Argument q = {"q", inputs.q};
  const Argument k = {"k", inputs.k};
  const Argument v = {"v", inputs.v};
  constexpr const char* kKeyAxes = "(batch, keys, kv_heads, head_dim)";
  constexpr const char* kValueAxes = "(batch, keys, kv_heads, value_dim)";
  require_tensor(q, 4, "(batch, queries, heads, head_dim)");
  require_tensor(k, 4, kKeyAxes);
  require_tensor(v, 4, kValueAxes);
  for (const Argument& tensor : {k, v}) {
    require_same_device(tensor, q);
    require_same_dtype(tensor, q);
  }

  const AttentionShape shape = {.batch = q.view.shape[0],
                                .queries = q.view.shape[1],
                                .keys = k.view.shape[1],
                                .heads = q.view.shape[2],
                                .kv_heads = k.view.shape[2],
                                .head_dim = q.view.shape[3],
                                .value_dim = v.view.shape[3]};
  require_shape(k, {shape.batch, shape.keys, shape.kv_heads, shape.head_dim}, kKeyAxes);
  require_shape(v, {shape.batch, shape.keys, shape.kv_heads, shape.value_dim}, kValueAxes);

  AttentionProblem problem = validate(shape, q.view.dtype, options);
  if (options.sinks) {
    const Argument sinks = {"sinks", *options.sinks};
    require_shape(sinks, {shape.heads}, "(heads,)");
    problem.sinks = head_table(sinks, q);
  }
  if (options.alibi_slopes) {
    const Argument slopes = {"alibi_slopes", *options.alibi_slopes};
    constexpr const char* kAxes = "(heads,) or (batch, heads)";
    if (slopes.view.rank == 2) {
      require_shape(slopes, {shape.batch, shape.heads}, kAxes);
    } else {
      require_shape(slopes, {shape.heads}, kAxes);
    }
    problem.slopes = head_table(slopes, q);
  }
  return problem;
}

void validate(const AttentionOutputs& outputs, const AttentionShape& shape,
              const AttentionInputs& inputs, const AttentionOptions& options) {
  const Argument q = {"q", inputs.q};
  const auto require_own_memory = [&](Argument output) {
    require_same_device(output, q);
    require_disjoint(output, q);
    require_disjoint(output, {"k", inputs.k});
    require_disjoint(output, {"v", inputs.v});
    if (options.sinks) require_disjoint(output, {"sinks", *options.sinks});
    if (options.alibi_slopes) require_disjoint(output, {"alibi_slopes", *options.alibi_slopes});
    require_distinct_elements(output);
  };

  const Argument out = {"out", outputs.out};
  require_shape(out, {shape.batch, shape.queries, shape.heads, shape.value_dim},
                "(batch, queries, heads, value_dim)");
  require_same_dtype(out, q);
  require_own_memory(out);
  if (outputs.lse) {
    const Argument lse = {"lse", *outputs.lse};
    require_shape(lse, {shape.batch, shape.heads, shape.queries}, "(batch, heads, queries)");
    if (lse.view.dtype != DType::float32) {
      fail("lse has dtype ", lse.view.dtype, "; float32 is accepted");
    }
    require_contiguous(lse);
    require_own_memory(lse);
    require_disjoint(lse, out);
  }
}

}  // namespace truetile::ops
