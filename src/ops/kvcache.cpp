#include "truetile/kvcache.hpp"

#include "base/float_mode.hpp"
#include "cpu/kvcache.hpp"
#include "cuda/kvcache.hpp"
#include "ops/kvcache_arguments.hpp"
#include "ops/paged_values.hpp"

namespace truetile {

void kvcache_attention(const KvCacheInputs& inputs, const AttentionOutputs& outputs,
                       const PagedOptions& options, const Execution& execution) {
  const KvCacheProblem problem = ops::validate(inputs, options);
  const AttentionOutputs batched =
      ops::validate(outputs, problem.paged.attention.shape, inputs, options);
  ops::check_steps(problem, inputs, execution);
  ops::check_scales(inputs.cache, execution);
  if (inputs.q.device.is_cuda()) {
    cuda::kvcache_attention(problem, batched, execution);
  } else {
    in_default_float_mode([&] { cpu::kvcache_attention(problem, batched); });
  }
}

AttentionShape kvcache_attention_shape(const KvCacheInputs& inputs, const PagedOptions& options) {
  return ops::validate(inputs, options).paged.attention.shape;
}

}  // namespace truetile
