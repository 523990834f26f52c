// From a ranking of kernels to the plan that a user reads.
#pragma once

#include <string>
#include <utility>

#include "base/text.hpp"
#include "cpu/block_kernels.hpp"
#include "cuda/registry.hpp"
#include "truetile/plan.hpp"

namespace truetile::ops {

// `rank` maps a target to a ranking.
template <class Rank>
Plan explain(const std::string& problem, Device device, const TargetOverride& wanted, Rank rank) {
  Plan result;
  result.problem = problem;
  if (!device.is_cuda() && !wanted.arch) {
    if (wanted.compiler) fail("compiler is given without arch; tensors on the CPU need both");
    result.target = "cpu";
    result.kernel = cpu::kernel_name();
    result.reason = "the tensors are on the CPU";
    return result;
  }

  const runtime::Gpu* const gpu = device.is_cuda() ? &runtime::Gpu::at(device.index) : nullptr;
  plan::Target target = {wanted.arch ? plan::parse_arch(*wanted.arch) : gpu->arch()};
  if (wanted.compiler) {
    target.compiler = plan::parse_compiler(*wanted.compiler);
  } else if (gpu != nullptr) {
    target.compiler = cuda::target_of(*gpu).compiler;
  }
  const bool on_this_gpu = !wanted.arch && !wanted.compiler;
  result.target = plan::describe(target);
  result.reason = "no kernel can serve this call";

  for (const auto& [config, reason, objection] : rank(target)) {
    std::string name = plan::spec_of(config).name;
    std::string refusal(objection);
    if (refusal.empty() && on_this_gpu) refusal = cuda::known_failure(*gpu, config);
    if (refusal.empty() && !result.kernel) {
      result.kernel = std::move(name);
      result.reason = reason;
      result.two_cta = plan::traits_of(config).two_cta;
    } else {
      result.passed_over.push_back({name, refusal.empty() ? std::string(reason) : refusal});
    }
  }
  return result;
}

}  // namespace truetile::ops
