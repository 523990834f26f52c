// Dense and packed attention, and the checks that the other attention operations borrow.
#pragma once

#include "dispatch/operation.hpp"
#include "ops/attention/problem.hpp"
#include "ops/mask/api.hpp"

namespace truetile::ops {

inline constexpr Axes kQueryAxes = {"(batch, queries, heads, head_dim)",
                                    "(total_queries, heads, head_dim)"};

inline constexpr std::array kFloatsAndE4m3 = {DType::float16, DType::bfloat16, DType::float32,
                                              DType::float8_e4m3fn};

inline DTypes query_dtypes(bool quantized) { return quantized ? DTypes(kFloatsAndE4m3) : kFloats; }

using Scale = std::variant<float, TensorView>;

// What errors call the keys and the values.
struct KeyNames {
  const char* k = "k";
  const char* v = "v";
};

// Checks what does not depend on tensors.
AttentionProblem validate(const AttentionShape& shape, DType dtype, const AttentionOptions& options,
                          KeyNames names = {});

// Checks only the options.
AttentionProblem with_options(const AttentionShape& shape, DType dtype,
                              const AttentionOptions& options);

// A tensor of floats on the device of q, whose shape has been checked. One element serves all
// heads.
kernels::HeadTable head_table(Argument table, Argument q);

// Checks the sinks and the ALiBi slopes, which may have a row for each of the `sequences`.
void add_head_tables(AttentionProblem& problem, const AttentionOptions& options, Argument q,
                     int64_t sequences, const char* slope_axes);

// The dtype of q, or if that is e4m3, of the output.
DType float_dtype(Argument q, const std::optional<TensorView>& out);

// If the scale is a tensor, its shape has been checked.
kernels::HeadScale head_scale(const char* name, const Scale& scale, Argument scaled);

// Checks the shape too. Tokens that are only appended belong to none of the `sequences`.
kernels::HeadScale head_scales(const char* name, const Scale& scale, Argument scaled,
                               int64_t kv_heads, std::optional<int64_t> sequences = {});

// The same for a scale that only e4m3 queries may have.
kernels::HeadScale e4m3_scales(const char* name, const Scale& scale, Argument q, int64_t kv_heads,
                               int64_t sequences);

// Of a tensor's values: always on the CPU, and on a GPU if the settings ask for it.
void check_scale(const char* name, const Scale& scale, const Execution& execution);

AttentionProblem validate(const AttentionInputs& inputs, const AttentionOptions& options,
                          const std::optional<TensorView>& out = {});

// Checks the mask and the biases, if there are any.
std::optional<kernels::Masking> masking_of(const AttentionInputs& inputs,
                                           const AttentionShape& shape);

int64_t count_sequences(Argument offsets);

// The offsets are on the host.
void require_rising(Argument offsets, int64_t rows);

// The options that shape the scores.
void score_fields(auto& visit, AttentionOptions& options) {
  visit(options.causal, {"causal"});
  visit(options.window, {"window"});
  visit(options.scale, {"scale"});
  visit(options.softcap, {"softcap"});
}

// What every forward pass gives.
struct ForwardResults {
  Result out = {{.name = "out", .role = Role::out}};
  Result lse = {{.name = "lse", .role = Role::requested}, false};

  // For an operation that has no backward, and so no residual.
  static ForwardResults of(const AttentionOutputs& outputs);

  void expect(const AttentionShape& shape, Batching batching, Argument q,
              bool may_be_float32 = false);
  AttentionOutputs batched(Batching batching) const;
};

struct AttentionArguments {
  AttentionInputs inputs;
  AttentionOptions options;
  bool masked = false;     // only a masked operation has these fields in Python and in its schema
  bool quantized = false;  // likewise

  void fields(auto& visit) {
    static constexpr std::array kSeed = {DType::int64};
    const DTypes dtypes = query_dtypes(quantized);
    visit(inputs.q, {"q", dtypes});
    visit(inputs.k, {"k", dtypes});
    visit(inputs.v, {"v", dtypes});
    visit(options.sinks, {"sinks"});
    visit(options.alibi_slopes, {"alibi_slopes"});
    if (inputs.packing) {
      visit(inputs.packing->cu_seqlens_q, {"cu_seqlens_q", kIndices});
      visit(inputs.packing->cu_seqlens_k, {"cu_seqlens_k", kIndices});
      visit(inputs.packing->max_seqlen_q, {"max_seqlen_q"});
      visit(inputs.packing->max_seqlen_k, {"max_seqlen_k"});
    }
    if (masked) {
      visit(inputs.mask, {"mask", kInt32});
      visit(inputs.bias, {"bias"});
      visit(inputs.relative_bias, {"relative_bias"});
    }
    if (quantized) {
      visit(inputs.q_scale, {"q_scale"});
      visit(inputs.k_scale, {"k_scale"});
      visit(inputs.v_scale, {"v_scale"});
      if (!inputs.packing) visit(options.fast, {"fast"});
    }
    score_fields(visit, options);
    visit(options.deterministic, {"deterministic"});
    visit(options.dropout.probability, {"dropout_p"});
    visit(options.dropout.seed, {"dropout_seed", kSeed});
  }

  Batching batching() const { return {inputs.packing.has_value()}; }
  void check_values(const AttentionProblem& problem, const Execution& execution) const;
};

struct Attention : AttentionArguments {
  static constexpr const char* kName = "attention";
  static constexpr auto kList = gpu::list_attention;

  ForwardResults results = {};
  // A float32 output has lost nothing, so one that is made for it has no columns.
  Result residual = {{.name = "residual", .role = Role::requested}, false};

  void fields(auto&& visit) {
    AttentionArguments::fields(visit);
    visit(results.out);
    visit(results.lse);
    visit(residual);
  }

  AttentionProblem validate();
  static std::string describe(const AttentionProblem& problem) {
    return truetile::describe(problem);
  }
  void cpu(const AttentionProblem& problem) const;
  void gpu(const AttentionProblem& problem, gpu::Launches& launches) const;
};

struct AttentionBackwardPass : AttentionArguments {
  static constexpr const char* kName = "attention_backward";
  static constexpr std::array kBytes = {DType::uint8};

  Result out = {{"out"}};
  Result lse = {{"lse"}};
  Result dout = {{"dout"}};
  Result dlse = {{"dlse"}, false};
  Result residual = {{"residual", kBytes}, false};
  Result dq = {{.name = "dq", .role = Role::result}};
  Result dk = {{.name = "dk", .role = Role::result}};
  Result dv = {{.name = "dv", .role = Role::result}};
  Result dsinks = {{.name = "dsinks", .role = Role::result}};
  Result dbias = {{.name = "dbias", .role = Role::requested}, false};
  Result drelative_bias = {{.name = "drelative_bias", .role = Role::requested}, false};

  void fields(auto&& visit) {
    AttentionArguments::fields(visit);
    for (Result* each : {&out, &lse, &dout, &dlse, &residual, &dq, &dk, &dv, &dsinks}) visit(*each);
    if (!masked) return;
    visit(dbias);
    visit(drelative_bias);
  }

  // For an array library that demands the same bits on every run.
  void make_deterministic() { options.deterministic = true; }

  AttentionProblem validate();
  static std::string describe(const AttentionProblem& problem) {
    return "backward of " + truetile::describe(problem);
  }
  void cpu(const AttentionProblem& problem) const;
  void gpu(const AttentionProblem& problem, gpu::Launches& launches) const;
};

struct MaskedAttention : Attention {
  static constexpr const char* kName = "masked_attention";
  static constexpr auto kList = gpu::list_masked_attention;
  MaskedAttention() { masked = true; }
};

struct MaskedAttentionBackwardPass : AttentionBackwardPass {
  static constexpr const char* kName = "masked_attention_backward";
  MaskedAttentionBackwardPass() { masked = true; }
};

struct VarlenAttention : Attention {
  static constexpr const char* kName = "varlen_attention";
  VarlenAttention() { inputs.packing.emplace(); }
};

// These two take e4m3 inputs, or `fast`, and have no backward.
struct QuantizedAttention : MaskedAttention {
  static constexpr const char* kName = "quantized_attention";
  static constexpr auto kList = gpu::list_quantized_attention;
  QuantizedAttention() { quantized = true; }
};

struct QuantizedVarlenAttention : VarlenAttention {
  static constexpr const char* kName = "quantized_varlen_attention";
  static constexpr auto kList = gpu::list_quantized_attention;
  QuantizedVarlenAttention() { quantized = true; }
};

struct VarlenAttentionBackwardPass : AttentionBackwardPass {
  static constexpr const char* kName = "varlen_attention_backward";
  VarlenAttentionBackwardPass() { inputs.packing.emplace(); }
};

}  // namespace truetile::ops
