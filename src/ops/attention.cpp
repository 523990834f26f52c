#include "truetile/attention.hpp"

#include "base/float_mode.hpp"
#include "cpu/attention.hpp"
#include "cuda/attention_backward.hpp"
#include "cuda/attention_forward.hpp"
#include "ops/attention_arguments.hpp"
#include "ops/packing.hpp"

namespace truetile {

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
