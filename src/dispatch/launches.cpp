#include "dispatch/launches.hpp"

#include "base/text.hpp"
#include "cpu/block_kernels.hpp"

namespace truetile::dispatch {
namespace {

// Ends a recorded run.
struct NoKernel {};

// The address of a recorded run's scratch, which nothing reads.
alignas(1024) char unread_scratch[1];

}  // namespace

const Kernel* Launches::find_among(std::span<const Candidate> candidates, const Kernel* beside) {
  for (std::size_t place = 0; place < candidates.size(); ++place) {
    const auto& [kernel, reason, objection] = candidates[place];
    if (records()) {
      if (objection.empty() && (gpu_ == nullptr || kernel->known_failure(*gpu_).empty())) {
        pass_over(candidates.subspan(place + 1));
        return chosen_.emplace_back(Chosen{kernel, nullptr, reason}).kernel;
      }
      pass_over(candidates.subspan(place, 1));
    } else if (objection.empty()) {
      if (const auto& loaded = kernel->admission(*this, beside).loaded)
        return chosen_.emplace_back(Chosen{kernel, &*loaded}).kernel;
    }
  }
  return nullptr;
}

void Launches::pass_over(std::span<const Candidate> candidates) {
  if (!records()) return;
  for (const auto& [kernel, reason, objection] : candidates) {
    std::string why(objection);
    if (why.empty() && gpu_ != nullptr) why = kernel->known_failure(*gpu_);
    plan_->passed_over.push_back({kernel->spec().name, why.empty() ? std::string(reason) : why});
  }
}

void Launches::refuse(std::span<const Candidate> candidates) const {
  if (records()) throw NoKernel{};
  std::string refusals;
  for (const auto& [kernel, reason, objection] : candidates)
    refusals += text("\n  ", kernel->spec().name, ": ", objection, kernel->known_failure(*gpu_));
  fail<Unsupported>("no kernel can serve this call on ", gpu_->name, " (", describe(target_),
                    "):", refusals);
}

const runtime::Kernel& Launches::loaded(const Kernel& kernel) {
  const auto chosen = std::ranges::find(chosen_, &kernel, &Chosen::kernel);
  if (chosen != chosen_.end()) return *chosen->loaded;
  const auto& auxiliary = kernel.admission(*this).loaded;
  if (!auxiliary) refuse(std::array{Candidate{&kernel}});
  return *auxiliary;
}

void Launches::note(const Kernel& kernel, const char* job) {
  const auto chosen = std::ranges::find(chosen_, &kernel, &Chosen::kernel);
  KernelChoice choice = {kernel.spec().name,
                         std::string(chosen != chosen_.end() ? chosen->reason : job)};
  if (chosen != chosen_.end() && !plan_->kernel) {
    plan_->kernel = choice.kernel;
    plan_->reason = choice.reason;
    plan_->two_cta = kernel.traits.two_cta;
  } else if (plan_->kernel != choice.kernel &&
             std::ranges::count(plan_->helpers, choice.kernel, &KernelChoice::kernel) == 0) {
    plan_->helpers.push_back(std::move(choice));
  }
}

void* Launches::scratch(std::size_t bytes) {
  if (!records()) return stream_->scratch(bytes);
  plan_->scratch_bytes += static_cast<int64_t>(bytes);
  return unread_scratch;
}

TensorView Launches::scratch(DType dtype, std::initializer_list<int64_t> shape) {
  TensorView tensor = TensorView::contiguous(nullptr, dtype, shape);
  tensor.data = scratch(checked_product("the scratch size", {tensor.size(), size_of(dtype)}));
  return tensor;
}

Plan record(std::string problem, Device device, const TargetOverride& wanted,
            const Settings& settings, const std::function<void(Launches&)>& work) {
  Plan plan = {.problem = std::move(problem)};
  if (!device.is_cuda() && !wanted.arch) {
    if (wanted.compiler) fail("compiler is given without arch; tensors on the CPU need both");
    return {plan.problem, "cpu", cpu::kernel_name(), "the tensors are on the CPU"};
  }
  const runtime::Gpu* const gpu = device.is_cuda() ? &runtime::Gpu::at(device.index) : nullptr;
  const bool as_it_is = gpu != nullptr && !wanted.arch && !wanted.compiler;
  const Target target = as_it_is ? target_of(*gpu) : imagined_target(wanted, gpu);
  plan.target = describe(target);
  try {
    Launches launches(plan, target, settings, as_it_is ? gpu : nullptr);
    work(launches);
    if (!plan.kernel && !launches.chosen_.empty()) launches.note(*launches.chosen_.front().kernel);
  } catch (const NoKernel&) {
    return {.problem = plan.problem,
            .target = plan.target,
            .reason = "no kernel can serve this call",
            .passed_over = plan.passed_over};
  }
  return plan;
}

}  // namespace truetile::dispatch

namespace truetile {

std::string to_string(const Plan& plan) {
  std::string lines = text("problem: ", plan.problem, "\ntarget:  ", plan.target,
                           "\nkernel:  ", plan.kernel.value_or("none"), "\nbecause: ", plan.reason);
  if (plan.scratch_bytes > 0) lines += text("\nscratch: ", plan.scratch_bytes, " bytes");
  const auto list = [&](const char* heading, const std::vector<KernelChoice>& choices) {
    if (!choices.empty()) lines += heading;
    for (const auto& [kernel, reason] : choices) lines += text("\n  ", kernel, ": ", reason);
  };
  list("\nhelped by:", plan.helpers);
  list("\npassed over:", plan.passed_over);
  return lines;
}

}  // namespace truetile
