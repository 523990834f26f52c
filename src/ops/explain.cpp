#include "ops/explain.hpp"

#include "base/text.hpp"
#include "cpu/block_kernels.hpp"

namespace truetile::ops {

Explanation::Explanation(std::string problem, Device device, const TargetOverride& wanted) {
  plan_.problem = std::move(problem);
  if (!device.is_cuda() && !wanted.arch) {
    if (wanted.compiler) fail("compiler is given without arch; tensors on the CPU need both");
    plan_.target = "cpu";
    record({cpu::kernel_name(), "the tensors are on the CPU"}, false);
    return;
  }

  plan::Target target;
  if (device.is_cuda()) {
    const runtime::Gpu& gpu = runtime::Gpu::at(device.index);
    if (!wanted.arch && !wanted.compiler) gpu_ = &gpu;
    target = gpu_ != nullptr ? cuda::target_of(gpu) : cuda::imagined_target(wanted, &gpu);
  } else {
    target = cuda::imagined_target(wanted, nullptr);
  }
  plan_.target = plan::describe(target);
  target_ = target;
}

void Explanation::add_helper(plan::Helper helper, const char* job) {
  if (plan_.kernel) plan_.helpers.push_back({plan::spec_of(helper).name, job});
}

void Explanation::record(KernelChoice choice, bool two_cta) {
  if (plan_.kernel) {
    plan_.helpers.push_back(std::move(choice));
    return;
  }
  plan_.kernel = std::move(choice.kernel);
  plan_.reason = std::move(choice.reason);
  plan_.two_cta = two_cta;
}

void Explanation::give_up() {
  plan_.kernel.reset();
  plan_.reason = "no kernel can serve this call";
  plan_.two_cta = false;
}

}  // namespace truetile::ops
