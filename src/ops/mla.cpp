#include "truetile/mla.hpp"

#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cpu/attention.hpp"
#include "cuda/mla_decode.hpp"
#include "ops/mla_arguments.hpp"
#include "ops/paged_values.hpp"

namespace truetile {

void mla_decode(const MlaInputs& inputs, const AttentionOutputs& outputs, const MlaOptions& options,
                const Execution& execution) {
  const MlaProblem problem = ops::validate(inputs, options);
  if (outputs.residual) fail("residual is given; it is accepted only where there is a backward");
  const AttentionOutputs views = ops::validate(outputs, problem.attention.shape, inputs);
  ops::check_requests(problem, inputs.page_table, inputs.kv_lens, std::nullopt, execution);
  ops::check_scale("kv_scale", inputs.kv_scale, execution);
  if (inputs.q_nope.device.is_cuda()) {
    cuda::mla_decode(problem, views, execution);
  } else {
    in_default_float_mode([&] { cpu::mla_decode(problem, views); });
  }
}

AttentionShape mla_decode_shape(const MlaInputs& inputs, const MlaOptions& options) {
  return ops::validate(inputs, options).attention.shape;
}

}  // namespace truetile
