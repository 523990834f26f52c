#include "ops/attention/api.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/checked.hpp"
#include "base/checks.hpp"
#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cuda/attention_backward.hpp"
#include "cuda/attention_forward.hpp"
#include "ops/host_copy.hpp"
#include "truetile/attention.hpp"

namespace truetile::ops {
namespace {

using kernels::IndexTable;
using std::int64_t;

constexpr int64_t kMaxSequences = 1 << 29;
constexpr const char* kAxes = "(sequences + 1,)";

IndexTable offset_table(Argument offsets, int64_t sequences, Argument q) {
  require_shape(offsets, {sequences + 1}, kAxes);
  return index_table(offsets, q);
}

// Long sequences hold most of the work, so a hint of one counts for more than the mean.
int typical_length(int64_t rows, int64_t sequences, const char* hint_name,
                   std::optional<int64_t> hint) {
  const int64_t longest = hint.value_or(0);
  if (longest < 0) fail(hint_name, " is ", longest, "; 0 or more is accepted, or none");
  const int64_t mean = kernels::ceil_div(rows, std::max<int64_t>(sequences, 1));
  return static_cast<int>(std::clamp(longest / 2, mean, rows));
}

}  // namespace

int64_t count_sequences(Argument offsets) {
  require_tensor(offsets, 1, kAxes);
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

PackedSequences validate(const Packing& packing, const AttentionShape& shape, Argument q) {
  const Argument query_offsets = {"cu_seqlens_q", packing.cu_seqlens_q};
  const int64_t count = count_sequences(query_offsets);
  return {
      .query_offsets = offset_table(query_offsets, count, q),
      .key_offsets = offset_table({"cu_seqlens_k", packing.cu_seqlens_k}, count, q),
      .count = count,
      .typical_queries = typical_length(shape.queries, count, "max_seqlen_q", packing.max_seqlen_q),
      .typical_keys = typical_length(shape.keys, count, "max_seqlen_k", packing.max_seqlen_k)};
}

void check_offsets(const AttentionInputs& inputs, const Execution& execution) {
  if (!inputs.packing || !checks_values(inputs.q.device, execution)) return;
  const HostCopy query_offsets(inputs.packing->cu_seqlens_q, execution);
  const HostCopy key_offsets(inputs.packing->cu_seqlens_k, execution);
  require_rising({"cu_seqlens_q", query_offsets.view()}, inputs.q.shape[0]);
  require_rising({"cu_seqlens_k", key_offsets.view()}, inputs.k.shape[0]);
}

namespace {

constexpr int64_t kMaxLength = 1 << 29;
constexpr int64_t kMaxHeadDim = 256;

constexpr Axes kKeyAxes = {"(batch, keys, kv_heads, head_dim)", "(total_keys, kv_heads, head_dim)"};
constexpr Axes kValueAxes = {"(batch, keys, kv_heads, value_dim)",
                             "(total_keys, kv_heads, value_dim)"};

// Keep every factor that kernels derive from these, such as scale / softcap, finite in float32.
constexpr double kLargestFactor = 1e18;
constexpr double kSmallestSoftcap = 1e-18;

Batching batching_of(const AttentionInputs& inputs) { return {inputs.packing.has_value()}; }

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
    if (seed.view.dtype != DType::int64)
      fail("dropout_seed has dtype ", seed.view.dtype, "; int64 is accepted");
    params.seed = static_cast<const kernels::u64*>(seed.view.data);
  }
  return params;
}

void require_seed(const Dropout& dropout) {
  if (dropout.probability > 0 && !dropout.seed) {
    fail("dropout_seed is missing, and dropout_p is ", dropout.probability,
         "; one int64 on the device of q is accepted");
  }
}

// All that a forward call reads, followed by `more`.
template <class... More>
auto tensors_read(const AttentionInputs& inputs, const AttentionOptions& options, More... more) {
  const std::optional<Packing>& packing = inputs.packing;
  return std::array{Argument{"q", inputs.q},
                    Argument{"k", inputs.k},
                    Argument{"v", inputs.v},
                    Argument{"cu_seqlens_q", packing ? packing->cu_seqlens_q : kAbsent},
                    Argument{"cu_seqlens_k", packing ? packing->cu_seqlens_k : kAbsent},
                    optional_argument("sinks", options.sinks),
                    optional_argument("alibi_slopes", options.alibi_slopes),
                    optional_argument("dropout_seed", options.dropout.seed),
                    more...};
}

void require_like_out(Argument tensor, const AttentionShape& shape, Batching batching, Argument q,
                      bool may_be_float32 = false) {
  batching.require_shape(tensor, {shape.batch, shape.queries, shape.heads, shape.value_dim},
                         kOutAxes);
  if (!may_be_float32 || tensor.view.dtype != DType::float32) require_same_dtype(tensor, q);
  require_same_device(tensor, q);
}

void require_residual(Argument residual, const AttentionShape& shape, Batching batching,
                      Argument out) {
  batching.require_shape(
      residual, {shape.batch, shape.heads, shape.queries, shape.value_dim},
      {"(batch, heads, queries, value_dim)", "(heads, total_queries, value_dim)"});
  if (residual.view.dtype != DType::uint8)
    fail("residual has dtype ", residual.view.dtype, "; uint8 is accepted");
  if (out.view.dtype == DType::float32)
    fail("residual is given, and out is float32; it is accepted only beside a 16-bit out");
  require_same_device(residual, out);
  require_contiguous(residual);
}

void require_like_lse(Argument tensor, const AttentionShape& shape, Batching batching, Argument q) {
  batching.require_shape(tensor, {shape.batch, shape.heads, shape.queries}, kLseAxes);
  require_float32(tensor);
  require_same_device(tensor, q);
}

// For q, k and v, and for their gradients.
void require_qkv(Argument q, Argument k, Argument v, const AttentionShape& shape,
                 const AttentionInputs& inputs) {
  const auto [batch, queries, keys, heads, kv_heads, head_dim, value_dim] = shape;
  for (const Argument& tensor : {q, k, v}) {
    require_same_device(tensor, {"q", inputs.q});
    require_same_dtype(tensor, {"q", inputs.q});
  }
  const Batching batching = batching_of(inputs);
  batching.require_shape(q, {batch, queries, heads, head_dim}, kQueryAxes);
  batching.require_shape(k, {batch, keys, kv_heads, head_dim}, kKeyAxes);
  batching.require_shape(v, {batch, keys, kv_heads, value_dim}, kValueAxes);
}

}  // namespace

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

AttentionProblem validate(const AttentionInputs& inputs, const AttentionOptions& options) {
  const Argument q = {"q", inputs.q};
  const Argument k = {"k", inputs.k};
  const Argument v = {"v", inputs.v};
  const Batching batching = batching_of(inputs);
  batching.require_tensor(q, 4, kQueryAxes);
  batching.require_tensor(k, 4, kKeyAxes);
  batching.require_tensor(v, 4, kValueAxes);
  require_floats(q.name, q.view.dtype);

  const AttentionInputs dense = batched(inputs);
  const AttentionShape shape = {.batch = dense.q.shape[0],
                                .queries = dense.q.shape[1],
                                .keys = dense.k.shape[1],
                                .heads = dense.q.shape[2],
                                .kv_heads = dense.k.shape[2],
                                .head_dim = dense.q.shape[3],
                                .value_dim = dense.v.shape[3]};
  require_qkv(q, k, v, shape, inputs);

  AttentionProblem problem = validate(shape, q.view.dtype, options);
  problem.dropout = dropout_of(options.dropout, q);
  if (inputs.packing) problem.packed = validate(*inputs.packing, shape, q);
  if (problem.packed) {
    add_head_tables(problem, options, q, problem.packed->count, "(heads,) or (sequences, heads)");
  } else {
    add_head_tables(problem, options, q, shape.batch, "(heads,) or (batch, heads)");
  }
  return problem;
}

void validate(const AttentionOutputs& outputs, const AttentionShape& shape, Batching batching,
              std::span<const Argument> read, bool for_backward) {
  const Argument residual = optional_argument("residual", outputs.residual);
  const Argument out = {"out", outputs.out};
  const Argument lse = optional_argument("lse", outputs.lse);
  require_like_out(out, shape, batching, read.front(), for_backward);
  if (outputs.residual) {
    if (!for_backward) fail("residual is given; it is accepted only where there is a backward");
    require_residual(residual, shape, batching, out);
  }
  if (outputs.lse) {
    require_like_lse(lse, shape, batching, read.front());
    require_contiguous(lse);
  }
  require_own_memory(std::array{out, lse, residual}, read);
}

void validate(const AttentionOutputs& outputs, const AttentionShape& shape,
              const AttentionInputs& inputs, const AttentionOptions& options) {
  require_seed(options.dropout);
  validate(outputs, shape, batching_of(inputs), tensors_read(inputs, options), true);
}

void validate(const AttentionBackward& tensors, const AttentionShape& shape,
              const AttentionOptions& options) {
  require_seed(options.dropout);
  const AttentionInputs& inputs = tensors.inputs;
  const Batching batching = batching_of(inputs);
  const Argument q = {"q", inputs.q};
  const Argument out = {"out", tensors.out};
  const Argument lse = {"lse", tensors.lse};
  const Argument dout = {"dout", tensors.dout};
  const Argument dlse = optional_argument("dlse", tensors.dlse);
  const Argument residual = optional_argument("residual", tensors.residual);
  require_like_out(out, shape, batching, q, true);
  if (tensors.residual) require_residual(residual, shape, batching, out);
  require_like_lse(lse, shape, batching, q);
  require_contiguous(lse);
  require_like_out(dout, shape, batching, q);
  if (tensors.dlse) require_like_lse(dlse, shape, batching, q);

  const Argument dq = {"dq", tensors.gradients.dq};
  const Argument dk = {"dk", tensors.gradients.dk};
  const Argument dv = {"dv", tensors.gradients.dv};
  const Argument dsinks = optional_argument("dsinks", tensors.gradients.dsinks);
  require_qkv(dq, dk, dv, shape, inputs);
  if (tensors.gradients.dsinks) {
    if (!options.sinks) fail("dsinks is given without sinks; it is accepted only with them");
    require_shape(dsinks, {shape.heads}, "(heads,)");
    require_float32(dsinks);
    require_contiguous(dsinks);
  }
  require_own_memory(std::array{dq, dk, dv, dsinks},
                     tensors_read(inputs, options, out, lse, dout, dlse, residual));
}

AttentionInputs batched(const AttentionInputs& inputs) {
  const Batching batching = batching_of(inputs);
  return {batching.batched(inputs.q), batching.batched(inputs.k), batching.batched(inputs.v)};
}

AttentionOutputs batched(const AttentionOutputs& outputs, const AttentionInputs& inputs) {
  const Batching batching = batching_of(inputs);
  return {batching.batched(outputs.out), batching.batched(outputs.lse),
          batching.batched(outputs.residual)};
}

AttentionBackward batched(const AttentionBackward& tensors) {
  const Batching batching = batching_of(tensors.inputs);
  const auto& [dq, dk, dv, dsinks] = tensors.gradients;
  return {.inputs = batched(tensors.inputs),
          .out = batching.batched(tensors.out),
          .lse = batching.batched(tensors.lse),
          .dout = batching.batched(tensors.dout),
          .dlse = batching.batched(tensors.dlse),
          .gradients = {batching.batched(dq), batching.batched(dk), batching.batched(dv), dsinks},
          .residual = batching.batched(tensors.residual)};
}

}  // namespace truetile::ops

namespace truetile {
namespace {

int64_t keys_read(const kernels::Band& band) {
  return band.keys_seen_by_any({0, band.queries}).size();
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

}  // namespace

Cost attention_cost(const AttentionShape& shape, DType dtype, const AttentionOptions& options) {
  const AttentionProblem problem = ops::validate(shape, dtype, options);
  return cost_of(problem, shape.head_dim + shape.value_dim, shape.queries, keys_read(problem.band));
}

Cost attention_backward_cost(const AttentionShape& shape, DType dtype,
                             const AttentionOptions& options) {
  const AttentionProblem problem = ops::validate(shape, dtype, options);
  // S, dQ and dK are products over head_dim, and dP and dV over value_dim. Beside what forward
  // moves, every row has a gradient.
  return cost_of(problem, 3 * shape.head_dim + 2 * shape.value_dim, 2 * shape.queries,
                 keys_read(problem.band) + shape.keys);
}

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const AttentionOptions& options, const Execution& execution) {
  const AttentionProblem problem = ops::validate(inputs, options);
  ops::validate(outputs, problem.shape, inputs, options);
  ops::check_offsets(inputs, execution);
  if (inputs.q.device.is_cuda()) {
    cuda::attention_forward(problem, ops::batched(inputs), ops::batched(outputs, inputs),
                            execution);
  } else {
    in_default_float_mode([&] {
      cpu::attention_forward(problem, ops::batched(inputs), ops::batched(outputs, inputs));
    });
  }
}

void attention_backward(const AttentionBackward& tensors, const AttentionOptions& options,
                        const Execution& execution) {
  const AttentionProblem problem = ops::validate(tensors.inputs, options);
  ops::validate(tensors, problem.shape, options);
  ops::check_offsets(tensors.inputs, execution);
  if (tensors.inputs.q.device.is_cuda()) {
    cuda::attention_backward(problem, ops::batched(tensors), execution);
  } else {
    in_default_float_mode([&] { cpu::attention_backward(problem, ops::batched(tensors)); });
  }
}

AttentionShape attention_shape(const AttentionInputs& inputs, const AttentionOptions& options) {
  return ops::validate(inputs, options).shape;
}

}  // namespace truetile
