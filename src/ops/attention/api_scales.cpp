// The checks of e4m3 inputs and their scales.
#include <cmath>

#include "base/text.hpp"
#include "cpu/elements.hpp"
#include "dispatch/host_copy.hpp"
#include "ops/attention/api.hpp"

namespace truetile::ops {

kernels::HeadScale head_scale(const char* name, const Scale& scale, Argument scaled) {
  const auto* const constant = std::get_if<float>(&scale);
  if (constant == nullptr)
    return {.table = head_table({name, std::get<TensorView>(scale)}, scaled)};
  if (!(*constant > 0 && std::isfinite(*constant))) {
    fail(name, " is ", *constant, "; a positive, finite float32 is accepted");
  }
  return {.constant = *constant};
}

kernels::HeadScale head_scales(const char* name, const Scale& scale, Argument scaled,
                               int64_t kv_heads, std::optional<int64_t> sequences) {
  const char* const axes = "one element, or (kv_heads,)";
  if (const auto* const tensor = std::get_if<TensorView>(&scale)) {
    require_tensor({name, *tensor}, tensor->rank, axes);
    if (tensor->size() != 1 && sequences && tensor->rank == 2) {
      require_shape({name, *tensor}, {*sequences, kv_heads}, "(requests, kv_heads)");
    } else if (tensor->size() != 1) {
      require_shape({name, *tensor}, {kv_heads}, axes);
    }
  }
  return head_scale(name, scale, scaled);
}

kernels::HeadScale e4m3_scales(const char* name, const Scale& scale, Argument q, int64_t kv_heads,
                               int64_t sequences) {
  const auto* const constant = std::get_if<float>(&scale);
  if (q.view.dtype != DType::float8_e4m3fn && (constant == nullptr || *constant != 1))
    fail(name, " is given, and q has dtype ", q.view.dtype,
         "; it is accepted only with float8_e4m3fn");
  return head_scales(name, scale, q, kv_heads, sequences);
}

void check_scale(const char* name, const Scale& scale, const Execution& execution) {
  const auto* const tensor = std::get_if<TensorView>(&scale);
  if (tensor == nullptr || !checks_values(tensor->device, execution)) return;
  const HostCopy copy(*tensor, execution);
  const Argument scales = {name, copy.view()};
  const kernels::HeadTable table = head_table(scales, scales);
  const int64_t heads = tensor->size() > 1 ? tensor->shape[tensor->rank - 1] : 1;
  for (int64_t index = 0; index < tensor->size(); ++index) {
    const float value = cpu::lookup(table, index / heads, index % heads);
    if (value > 0 && std::isfinite(value)) continue;
    const std::string request = tensor->rank == 2 ? text(index / heads, ", ") : "";
    fail(name, tensor->size() > 1 ? text("[", request, index % heads, "]") : "", " is ", value,
         "; a positive, finite number is accepted");
  }
}

DType float_dtype(Argument q, const std::optional<TensorView>& out) {
  if (q.view.dtype != DType::float8_e4m3fn) return q.view.dtype;
  if (out) require_floats("out", out->dtype);
  return out ? out->dtype : DType::bfloat16;
}

}  // namespace truetile::ops
