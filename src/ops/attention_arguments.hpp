// From the arguments of an attention call to a problem that back ends can trust.
#pragma once

#include "plan/attention_problem.hpp"

namespace truetile::ops {

// Checks what does not depend on tensors.
AttentionProblem validate(const AttentionShape& shape, DType dtype,
                          const AttentionOptions& options);

AttentionProblem validate(const AttentionInputs& inputs, const AttentionOptions& options);

void validate(const AttentionOutputs& outputs, const AttentionShape& shape,
              const AttentionInputs& inputs, const AttentionOptions& options);

void validate(const AttentionBackward& tensors, const AttentionShape& shape,
              const AttentionOptions& options);

// Valid tensors as back ends take them: a packed batch is a batch of one.
AttentionInputs batched(const AttentionInputs& inputs);
AttentionOutputs batched(const AttentionOutputs& outputs, const AttentionInputs& inputs);
AttentionBackward batched(const AttentionBackward& tensors);

}  // namespace truetile::ops
