#include "truetile/attention.hpp"

#include "base/checked.hpp"
#include "cpu/attention.hpp"
#include "cuda/attention_forward.hpp"
#include "ops/attention_arguments.hpp"
#include "ops/explain.hpp"
#include "plan/attention_forward.hpp"

namespace truetile {

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const AttentionOptions& options, const Execution& execution) {
  const AttentionProblem problem = ops::validate(inputs, options);
  ops::validate(outputs, problem.shape, inputs, options);
  if (inputs.q.device.is_cuda()) {
    cuda::attention_forward(problem, inputs, outputs, execution);
  } else {
    cpu::attention_forward(problem, inputs, outputs);
  }
}

AttentionShape attention_shape(const AttentionInputs& inputs, const AttentionOptions& options) {
  return ops::validate(inputs, options).shape;
}

Plan explain_attention(const AttentionInputs& inputs, const AttentionOptions& options,
                       const TargetOverride& target, const Settings& settings) {
  const AttentionProblem problem = ops::validate(inputs, options);
  return ops::explain(describe(problem), inputs.q.device, target, [&](const plan::Target& machine) {
    return plan::rank_forward(problem, machine, settings);
  });
}

Cost attention_cost(const AttentionShape& shape, DType dtype, const AttentionOptions& options) {
  const kernels::Band band = ops::validate(shape, dtype, options).band;
  const std::int64_t width = shape.head_dim + shape.value_dim;
  const std::int64_t keys_read = band.keys_seen_by_any({0, band.queries}).size();
  constexpr const char* kBytes = "the byte count";
  const std::int64_t rows =
      checked_sum(kBytes, checked_product(kBytes, {shape.queries, shape.heads}),
                  checked_product(kBytes, {keys_read, shape.kv_heads}));
  return {.flops = checked_product("the FLOP count",
                                   {2, shape.batch, shape.heads, visible_pairs(band), width}),
          .bytes = checked_product(kBytes, {shape.batch, rows, width, size_of(dtype)})};
}

}  // namespace truetile
