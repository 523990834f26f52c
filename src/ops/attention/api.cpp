#include "ops/attention/api.hpp"

#include <algorithm>
#include <cmath>

#include "base/integers.hpp"
#include "base/text.hpp"
#include "dispatch/host_copy.hpp"

namespace truetile::ops {
namespace {

using kernels::IndexTable;

constexpr int64_t kMaxSequences = 1 << 29;
constexpr int64_t kMaxLength = 1 << 29;
constexpr int64_t kMaxHeadDim = 512;

constexpr const char* kOffsetAxes = "(sequences + 1,)";
constexpr Axes kKeyAxes = {"(batch, keys, kv_heads, head_dim)", "(total_keys, kv_heads, head_dim)"};
constexpr Axes kValueAxes = {"(batch, keys, kv_heads, value_dim)",
                             "(total_keys, kv_heads, value_dim)"};

// Keep every factor that kernels derive from these, such as scale / softcap, finite in float32.
constexpr double kLargestFactor = 1e18;
constexpr double kSmallestSoftcap = 1e-18;

IndexTable offset_table(Argument offsets, int64_t sequences, Argument q) {
  require_shape(offsets, {sequences + 1}, kOffsetAxes);
  return index_table(offsets, q);
}

// Long sequences hold most of the work, so a hint of one counts for more than the mean.
int typical_length(int64_t rows, int64_t sequences, const char* hint_name,
                   std::optional<int64_t> hint) {
  const int64_t longest = hint.value_or(0);
  if (longest < 0) fail(hint_name, " is ", longest, "; 0 or more is accepted, or none");
  const int64_t mean = ceil_div(rows, std::max<int64_t>(sequences, 1));
  return static_cast<int>(std::clamp(longest / 2, mean, rows));
}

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

void require_sizes(const AttentionShape& shape, KeyNames names) {
  if (shape.batch < 0) fail("q has batch ", shape.batch, "; 0 or more is accepted");
  require_length("q", shape.queries);
  require_length(names.k, shape.keys);
  require_head_dim("q", shape.head_dim);
  require_head_dim(names.v, shape.value_dim);
  if (shape.heads < 1 || shape.kv_heads < 1 || shape.heads % shape.kv_heads != 0) {
    fail("q has ", shape.heads, " heads and ", names.k, " has ", shape.kv_heads,
         "; q's must be a positive multiple of ", names.k, "'s");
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

// The seed may be missing, since a call that is only planned needs none.
std::optional<kernels::DropoutParams> dropout_of(const Dropout& dropout, Argument q) {
  if (!(dropout.probability >= 0 && dropout.probability < 1)) {
    fail("dropout_p is ", dropout.probability, "; a number from 0 to below 1 is accepted");
  }
  if (dropout.probability == 0) return {};
  auto params = kernels::DropoutParams::of(dropout.probability);
  if (dropout.seed) {
    const Argument seed = {"dropout_seed", *dropout.seed};
    require_one_element(seed);
    require_same_device(seed, q);
    require_dtype(seed, DType::int64);
    params.seed = static_cast<const kernels::u64*>(seed.view.data);
  }
  return params;
}

// Checks all but the values of the offsets.
PackedSequences sequences_of(const Packing& packing, const AttentionShape& shape, Argument q) {
  const Argument query_offsets = {"cu_seqlens_q", packing.cu_seqlens_q};
  const int64_t count = count_sequences(query_offsets);
  return {
      .query_offsets = offset_table(query_offsets, count, q),
      .key_offsets = offset_table({"cu_seqlens_k", packing.cu_seqlens_k}, count, q),
      .count = count,
      .typical_queries = typical_length(shape.queries, count, "max_seqlen_q", packing.max_seqlen_q),
      .typical_keys = typical_length(shape.keys, count, "max_seqlen_k", packing.max_seqlen_k)};
}

void expect_out(Result& out, const AttentionShape& shape, Batching batching, Argument q,
                bool may_be_float32) {
  const bool wide = may_be_float32 && out.view && out.view->dtype == DType::float32;
  std::optional<DType> dtype;
  if (wide) dtype = DType::float32;
  if (q.view.dtype == DType::float8_e4m3fn) dtype = float_dtype(q, out.view);
  out.expect({batching.shape({shape.batch, shape.queries, shape.heads, shape.value_dim}),
              batching.axes(kOutAxes), dtype},
             q);
}

void expect_lse(Result& lse, const AttentionShape& shape, Batching batching, Argument q,
                bool contiguous) {
  lse.expect({batching.shape({shape.batch, shape.heads, shape.queries}), batching.axes(kLseAxes),
              DType::float32, contiguous},
             q);
}

void expect_residual(Result& residual, const AttentionShape& shape, Batching batching, Argument q,
                     const Result& out) {
  constexpr Axes kAxes = {"(batch, heads, queries, value_dim)",
                          "(heads, total_queries, value_dim)"};
  const bool wide = (out.view ? *out.view : q.view).dtype == DType::float32;
  if (wide && residual.view && residual.view->size() > 0)
    fail("residual is given, and out is float32; it is accepted only beside a 16-bit out");
  residual.expect(
      {batching.shape({shape.batch, shape.heads, shape.queries, wide ? 0 : shape.value_dim}),
       batching.axes(kAxes), DType::uint8, true},
      q);
}

void expect_bias_gradient(Result& gradient, const char* name,
                          const std::optional<TensorView>& bias) {
  if (bias) {
    gradient.expect({Shape(shape_of(*bias)), "the shape of the bias", {}, true}, {name, *bias});
  } else if (gradient.view || gradient.wanted) {
    fail(gradient.field.name, " is asked for without ", name, "; it is accepted only with one");
  }
}

void refuse_beside_e4m3(const AttentionInputs& inputs, const AttentionOptions& options) {
  const char* const name = inputs.mask                        ? "mask"
                           : inputs.bias                      ? "bias"
                           : inputs.relative_bias             ? "relative_bias"
                           : options.dropout.probability != 0 ? "dropout_p"
                                                              : nullptr;
  if (name != nullptr)
    fail<Unsupported>(
        name, " is given, and q has dtype float8_e4m3fn; it is accepted with float16 and bfloat16");
}

void require_derivative(const AttentionProblem& problem) {
  if (problem.e4m3 || problem.fast)
    fail<Unsupported>(problem.e4m3 ? "q has dtype float8_e4m3fn" : "fast is set",
                      ", and attention in 8 bits has no derivative");
}

// As back ends take them: a packed batch is a batch of one.
AttentionInputs batched(const AttentionInputs& inputs) {
  const Batching batching = {inputs.packing.has_value()};
  return {batching.batched(inputs.q), batching.batched(inputs.k), batching.batched(inputs.v)};
}

std::optional<TensorView> batched_residual(const Result& residual, Batching batching) {
  return residual.view && residual.view->size() > 0 ? batching.batched(residual.view)
                                                    : std::nullopt;
}

AttentionOutputs batched_outputs(const Attention& op) {
  AttentionOutputs outputs = op.results.batched(op.batching());
  outputs.residual = batched_residual(op.residual, op.batching());
  return outputs;
}

AttentionBackward batched_tensors(const AttentionBackwardPass& op) {
  const auto of = [&](const Result& tensor) {
    return op.batching().batched(tensor.argument().view);
  };
  return {.inputs = batched(op.inputs),
          .out = of(op.out),
          .lse = of(op.lse),
          .dout = of(op.dout),
          .dlse = op.batching().batched(op.dlse.view),
          .gradients = {of(op.dq), of(op.dk), of(op.dv), op.dsinks.view, op.dbias.view,
                        op.drelative_bias.view},
          .residual = batched_residual(op.residual, op.batching())};
}

// `depth` is the multiply-adds for each visible pair. Each head moves `query_rows` and each KV head
// `key_rows` rows of head_dim + value_dim elements.
Cost cost_of(const AttentionProblem& problem, int64_t depth, int64_t query_rows, int64_t key_rows) {
  constexpr const char* kBytes = "the byte count";
  const AttentionShape& shape = problem.shape;
  const int64_t rows = checked_sum(kBytes, checked_product(kBytes, {query_rows, shape.heads}),
                                   checked_product(kBytes, {key_rows, shape.kv_heads}));
  const int64_t row_bytes = (shape.head_dim + shape.value_dim) * size_of(problem.dtype);
  return {.flops = checked_product(
              "the FLOP count", {2, shape.batch, shape.heads, visible_pairs(problem.band), depth}),
          .bytes = checked_product(kBytes, {shape.batch, rows, row_bytes})};
}

int64_t keys_read(const kernels::Band& band) {
  return band.keys_seen_by_any({0, band.queries}).size();
}

}  // namespace

int64_t count_sequences(Argument offsets) {
  require_tensor(offsets, 1, kOffsetAxes);
  const int64_t count = offsets.view.shape[0] - 1;
  if (count < 0 || count > kMaxSequences) {
    fail(offsets.name, " has ", count + 1, " entries; 1 to 2^29 + 1 are accepted");
  }
  return count;
}

void require_rising(Argument offsets, int64_t rows) {
  const IndexTable table = last_axis(offsets.view);
  int64_t previous = 0;
  for (int64_t index = 0; index < offsets.view.shape[0]; ++index) {
    const int64_t offset = table[index];
    if (offset < previous || offset > rows) {
      fail(offsets.name, "[", index, "] is ", offset, "; ", previous, " to ", rows,
           " is accepted, since offsets neither fall nor leave the tensor's rows");
    }
    previous = offset;
  }
}

AttentionProblem validate(const AttentionShape& shape, DType dtype, const AttentionOptions& options,
                          KeyNames names) {
  require_floats("q", dtype);
  require_sizes(shape, names);
  return with_options(shape, dtype, options);
}

AttentionProblem with_options(const AttentionShape& shape, DType dtype,
                              const AttentionOptions& options) {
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

kernels::HeadTable head_table(Argument table, Argument q) {
  require_floats(table.name, table.view.dtype);
  require_same_device(table, q);
  const TensorView& view = table.view;
  return {.data = view.data,
          .batch_stride = view.rank == 2 && view.size() > 1 ? view.strides[0] : 0,
          .head_stride = view.size() > 1 ? view.strides[view.rank - 1] : 0,
          .element = element_of(view.dtype)};
}

void add_head_tables(AttentionProblem& problem, const AttentionOptions& options, Argument q,
                     int64_t sequences, const char* slope_axes) {
  const int64_t heads = problem.shape.heads;
  if (options.sinks) {
    const Argument sinks = {"sinks", *options.sinks};
    require_shape(sinks, {heads}, "(heads,)");
    problem.sinks = head_table(sinks, q);
  }
  if (options.alibi_slopes) {
    const Argument slopes = {"alibi_slopes", *options.alibi_slopes};
    if (slopes.view.rank == 2) {
      require_shape(slopes, {sequences, heads}, slope_axes);
    } else {
      require_shape(slopes, {heads}, slope_axes);
    }
    problem.slopes = head_table(slopes, q);
  }
}

AttentionProblem validate(const AttentionInputs& inputs, const AttentionOptions& options,
                          const std::optional<TensorView>& out) {
  const Argument q = {"q", inputs.q};
  const Argument k = {"k", inputs.k};
  const Argument v = {"v", inputs.v};
  const Batching batching = {inputs.packing.has_value()};
  batching.require_tensor(q, 4, kQueryAxes);
  batching.require_tensor(k, 4, kKeyAxes);
  batching.require_tensor(v, 4, kValueAxes);
  const bool e4m3 = q.view.dtype == DType::float8_e4m3fn;
  const DType dtype = float_dtype(q, out);
  require_floats(q.name, dtype);
  if (e4m3) refuse_beside_e4m3(inputs, options);

  const AttentionInputs dense = batched(inputs);
  const AttentionShape shape = {.batch = dense.q.shape[0],
                                .queries = dense.q.shape[1],
                                .keys = dense.k.shape[1],
                                .heads = dense.q.shape[2],
                                .kv_heads = dense.k.shape[2],
                                .head_dim = dense.q.shape[3],
                                .value_dim = dense.v.shape[3]};
  for (const Argument& tensor : {k, v}) {
    require_same_device(tensor, q);
    require_same_dtype(tensor, q);
  }
  batching.require_shape(k, {shape.batch, shape.keys, shape.kv_heads, shape.head_dim}, kKeyAxes);
  batching.require_shape(v, {shape.batch, shape.keys, shape.kv_heads, shape.value_dim}, kValueAxes);

  // A float32 output is that of a bfloat16 call, before its rounding.
  AttentionProblem problem =
      validate(shape, e4m3 && dtype == DType::float32 ? DType::bfloat16 : dtype, options);
  problem.dropout = dropout_of(options.dropout, q);
  problem.masking = masking_of(inputs, shape);
  if (inputs.packing) problem.packed = sequences_of(*inputs.packing, shape, q);
  const int64_t sequences = problem.packed ? problem.packed->count : shape.batch;
  add_head_tables(problem, options, q, sequences,
                  batching.axes({"(heads,) or (batch, heads)", "(heads,) or (sequences, heads)"}));
  problem.scales = {e4m3_scales("q_scale", inputs.q_scale, q, shape.kv_heads, sequences),
                    e4m3_scales("k_scale", inputs.k_scale, q, shape.kv_heads, sequences),
                    e4m3_scales("v_scale", inputs.v_scale, q, shape.kv_heads, sequences)};
  problem.e4m3 = e4m3;
  problem.fast = options.fast;
  return problem;
}

ForwardResults ForwardResults::of(const AttentionOutputs& outputs) {
  if (outputs.residual) fail("residual is given; it is accepted only where there is a backward");
  ForwardResults results;
  results.out.view = outputs.out;
  results.lse.view = outputs.lse;
  return results;
}

void ForwardResults::expect(const AttentionShape& shape, Batching batching, Argument q,
                            bool may_be_float32) {
  expect_out(out, shape, batching, q, may_be_float32);
  expect_lse(lse, shape, batching, q, true);
}

AttentionOutputs ForwardResults::batched(Batching batching) const {
  return {batching.batched(out.argument().view), batching.batched(lse.view)};
}

void AttentionArguments::check_values(const AttentionProblem&, const Execution& execution) const {
  if (options.dropout.probability > 0 && !options.dropout.seed) {
    fail("dropout_seed is missing, and dropout_p is ", options.dropout.probability,
         "; one int64 on the device of q is accepted");
  }
  check_scale("q_scale", inputs.q_scale, execution);
  check_scale("k_scale", inputs.k_scale, execution);
  check_scale("v_scale", inputs.v_scale, execution);
  if (!inputs.packing || !checks_values(inputs.q.device, execution)) return;
  const HostCopy query_offsets(inputs.packing->cu_seqlens_q, execution);
  const HostCopy key_offsets(inputs.packing->cu_seqlens_k, execution);
  require_rising({"cu_seqlens_q", query_offsets.view()}, inputs.q.shape[0]);
  require_rising({"cu_seqlens_k", key_offsets.view()}, inputs.k.shape[0]);
}

AttentionProblem Attention::validate() {
  const AttentionProblem problem = ops::validate(inputs, options, results.out.view);
  if (residual.wanted || residual.view) require_derivative(problem);
  const Argument q = {"q", inputs.q};
  results.expect(problem.shape, batching(), q, true);
  expect_residual(residual, problem.shape, batching(), q, results.out);
  return problem;
}

void Attention::cpu(const AttentionProblem& problem) const {
  cpu::attention_forward(problem, batched(inputs), batched_outputs(*this));
}

void Attention::gpu(const AttentionProblem& problem, gpu::Launches& launches) const {
  gpu::attention_forward(problem, batched(inputs), batched_outputs(*this), launches);
}

AttentionProblem AttentionBackwardPass::validate() {
  const AttentionProblem problem = ops::validate(inputs, options);
  require_derivative(problem);
  const AttentionShape& shape = problem.shape;
  const Argument q = {"q", inputs.q};
  expect_out(out, shape, batching(), q, true);
  expect_residual(residual, shape, batching(), q, out);
  expect_lse(lse, shape, batching(), q, true);
  expect_out(dout, shape, batching(), q, false);
  expect_lse(dlse, shape, batching(), q, false);
  dq.expect({Shape(shape_of(inputs.q)), batching().axes(kQueryAxes)}, q);
  dk.expect({Shape(shape_of(inputs.k)), batching().axes(kKeyAxes)}, q);
  dv.expect({Shape(shape_of(inputs.v)), batching().axes(kValueAxes)}, q);
  if (options.sinks) {
    dsinks.expect({{shape.heads}, "(heads,)", DType::float32, true}, q);
  } else if (dsinks.view) {
    fail("dsinks is given without sinks; it is accepted only with them");
  }
  expect_bias_gradient(dbias, "bias", inputs.bias);
  expect_bias_gradient(drelative_bias, "relative_bias", inputs.relative_bias);
  return problem;
}

void AttentionBackwardPass::cpu(const AttentionProblem& problem) const {
  cpu::attention_backward(problem, batched_tensors(*this));
}

void AttentionBackwardPass::gpu(const AttentionProblem& problem, gpu::Launches& launches) const {
  gpu::attention_backward(problem, batched_tensors(*this), launches);
}

}  // namespace truetile::ops

namespace truetile {

std::string describe_scores(const AttentionProblem& problem) {
  return text(problem.softcap > 0 ? text(", softcap ", problem.softcap) : "",
              problem.slopes.data != nullptr ? ", ALiBi" : "",
              problem.sinks.data != nullptr ? ", sinks" : "");
}

std::string describe(const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  const int64_t diagonal = shape.keys - shape.queries;
  const int64_t left = diagonal - problem.band.begin_offset;
  const int64_t right = problem.band.end_offset - 1 - diagonal;
  const std::string batch =
      problem.packed ? text("packed batch ", problem.packed->count) : text("batch ", shape.batch);
  std::string description =
      text("attention, ", problem.input_dtype(), ", ", batch, ", ", shape.queries, " queries on ",
           shape.keys, " keys, heads ", shape.heads, "/", shape.kv_heads, ", dims ", shape.head_dim,
           "/", shape.value_dim);
  if (right < shape.queries) description += right == 0 ? ", causal" : text(", right bound ", right);
  if (left < shape.keys) description += text(", left bound ", left);
  description += describe_scores(problem);
  if (problem.masking && problem.masking->has_mask()) description += ", mask";
  if (problem.has_bias()) description += ", bias";
  if (problem.dropout) description += ", dropout";
  if (problem.deterministic) description += ", deterministic";
  if (problem.fast) description += ", fast";
  return description;
}

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const AttentionOptions& options, const Execution& execution) {
  ops::Attention op = {{inputs, options, true, true},
                       ops::ForwardResults::of({outputs.out, outputs.lse})};
  op.residual.view = outputs.residual;
  dispatch::run(op, execution);
}

void attention_backward(const AttentionBackward& tensors, const AttentionOptions& options,
                        const Execution& execution) {
  ops::AttentionBackwardPass op = {{tensors.inputs, options, true}};
  op.out.view = tensors.out;
  op.lse.view = tensors.lse;
  op.dout.view = tensors.dout;
  op.dlse.view = tensors.dlse;
  op.residual.view = tensors.residual;
  op.dq.view = tensors.gradients.dq;
  op.dk.view = tensors.gradients.dk;
  op.dv.view = tensors.gradients.dv;
  op.dsinks.view = tensors.gradients.dsinks;
  op.dbias.view = tensors.gradients.dbias;
  op.drelative_bias.view = tensors.gradients.drelative_bias;
  dispatch::run(op, execution);
}

AttentionShape attention_shape(const AttentionInputs& inputs, const AttentionOptions& options) {
  return ops::validate(inputs, options).shape;
}

Plan explain_attention(const AttentionInputs& inputs, const AttentionOptions& options,
                       const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::Attention{{inputs, options}}, target, settings);
}

Plan explain_attention_backward(const AttentionInputs& inputs, const AttentionOptions& options,
                                const TargetOverride& target, const Settings& settings) {
  return dispatch::explain(ops::AttentionBackwardPass{{inputs, options}}, target, settings);
}

Cost attention_cost(const AttentionShape& shape, DType dtype, const AttentionOptions& options) {
  const AttentionProblem problem = ops::validate(shape, dtype, options);
  return ops::cost_of(problem, shape.head_dim + shape.value_dim, shape.queries,
                      ops::keys_read(problem.band));
}

Cost attention_backward_cost(const AttentionShape& shape, DType dtype,
                             const AttentionOptions& options) {
  const AttentionProblem problem = ops::validate(shape, dtype, options);
  // S, dQ and dK are GEMMs over head_dim, and dP and dV over value_dim. Beside what forward
  // moves, every row has a gradient.
  return ops::cost_of(problem, 3 * shape.head_dim + 2 * shape.value_dim, 2 * shape.queries,
                      ops::keys_read(problem.band) + shape.keys);
}

}  // namespace truetile
