#include "plan/operations.hpp"

#include <algorithm>

#include "plan/catalogue.hpp"

namespace truetile::plan {
namespace {

struct Operation {
  std::string_view name;
  std::string_view stem;  // what follows the family in the names of its main kernels
  std::vector<Helper> helpers;
};

const std::vector<Operation>& operations() {
  using enum Helper;
  static const std::vector<Operation> table = {
      {"attention",
       "attention_",
       {gather, schedule_packed, merge, merge_backward, backward_prepare, round_sums, add_parts,
        sink_gradient}},
      {"attention_forward", "attention_forward_", {gather, schedule_packed, merge}},
      {"paged_attention", "paged_", {gather, schedule_paged, merge_splits}},
      {"kvcache_attention", "paged_", {gather, schedule_paged, merge_splits, step_cache}},
      {"append_kv", {}, {append_kv}},
      {"mla_decode", "mla_", {gather, schedule_paged, merge_splits}},
      {"quantize",
       {},
       {gather, quantize_fp16, quantize_bf16, quantize_fp32, global_scale, dequantize,
        convert_scales}},
      {"scaled_mm", "gemm_", {gather, widen, fold, prepare_cublas_lt, convert_scales}},
  };
  return table;
}

}  // namespace

std::vector<std::string> operation_names() {
  std::vector<std::string> names;
  for (const Operation& operation : operations()) names.emplace_back(operation.name);
  return names;
}

bool serves(std::string_view kernel, std::string_view operation) {
  const std::string_view after_family = kernel.substr(kernel.find('_') + 1);
  return kernel.starts_with("sm") && std::ranges::any_of(operations(), [&](const Operation& each) {
           return each.name == operation && !each.stem.empty() &&
                  after_family.starts_with(each.stem);
         });
}

bool helps(std::string_view kernel, std::string_view operation) {
  const auto is_kernel = [&](Helper helper) { return spec_of(helper).name == kernel; };
  return std::ranges::any_of(operations(), [&](const Operation& each) {
    return each.name == operation && std::ranges::any_of(each.helpers, is_kernel);
  });
}

}  // namespace truetile::plan
