#include "base/text.hpp"
#include "cuda/attention_backward.hpp"

namespace truetile {

void cuda::attention_backward(const AttentionProblem&, const AttentionBackward&, const Execution&) {
  fail<Unsupported>("this version has no backward pass on a GPU");
}

Plan explain_attention_backward(const AttentionInputs&, const AttentionOptions&,
                                const TargetOverride&, const Settings&) {
  fail<Unsupported>("this version cannot explain the backward pass");
}

}  // namespace truetile
