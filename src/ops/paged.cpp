#include "truetile/paged.hpp"

#include "base/float_mode.hpp"
#include "cpu/append_kv.hpp"
#include "cpu/attention.hpp"
#include "cuda/append_kv.hpp"
#include "cuda/paged_attention.hpp"
#include "ops/paged_arguments.hpp"
#include "ops/paged_values.hpp"

namespace truetile {

void paged_attention(const PagedInputs& inputs, const AttentionOutputs& outputs,
                     const PagedOptions& options, const Execution& execution) {
  const PagedProblem problem = ops::validate(inputs, options);
  const AttentionOutputs batched = ops::validate(outputs, problem.attention.shape, inputs, options);
  ops::check_requests(problem, inputs.page_table, inputs.kv_lens, inputs.cu_seqlens_q, execution);
  ops::check_scales(inputs.cache, execution);
  if (inputs.q.device.is_cuda()) {
    cuda::paged_attention(problem, batched, execution);
  } else {
    in_default_float_mode([&] { cpu::paged_attention(problem, batched); });
  }
}

AttentionShape paged_attention_shape(const PagedInputs& inputs, const PagedOptions& options) {
  return ops::validate(inputs, options).attention.shape;
}

void append_kv(const TensorView& k, const TensorView& v, const PagedCache& cache,
               const TensorView& slots, const Execution& execution) {
  const AppendProblem problem = ops::validate_append(k, v, cache, slots);
  ops::check_slots(slots, cache, execution);
  ops::check_scales(cache, execution);
  if (k.device.is_cuda()) {
    cuda::append_kv(problem, execution);
  } else {
    in_default_float_mode([&] { cpu::append_kv(problem); });
  }
}

}  // namespace truetile
