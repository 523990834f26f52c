// Launchers choose kernels, allocate and launch through one object, which either does all that or
// only records it. So `explain` is a recorded run, and cannot differ from a real one.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "base/integers.hpp"
#include "dispatch/kernel.hpp"
#include "runtime/tensor_map.hpp"
#include "truetile/plan.hpp"

namespace truetile::dispatch {

struct Grid {
  int64_t ctas = 1;
  runtime::Kernel::Start start = runtime::Kernel::Start::early;
  int cluster_size = 1;  // of a kernel that is compiled without one
};

class Launches {
 public:
  // Runs on the stream.
  Launches(runtime::Stream& stream, const Settings& settings)
      : target_(without_margin(target_of(stream.gpu()), settings.sm_margin)),
        settings_(settings),
        stream_(&stream),
        gpu_(&stream.gpu()) {}

  // Runs the self-check of a kernel, which may also launch those that the `caller` has chosen.
  Launches(runtime::Stream& stream, const Launches& caller, const Kernel& kernel,
           const runtime::Kernel& loaded)
      : Launches(caller) {
    stream_ = &stream;
    chosen_.insert(chosen_.begin(), {&kernel, &loaded});
    target_.l2_bytes = 1 << 20;
    plan_for(4);
  }

  // Records. With a `gpu`, the plan is for that very one, and leaves out kernels that it refused.
  Launches(Plan& plan, const Target& target, const Settings& settings, const runtime::Gpu* gpu)
      : target_(without_margin(target, settings.sm_margin)),
        settings_(settings),
        gpu_(gpu),
        plan_(&plan) {}

  const Target& target() const { return target_; }
  const Settings& settings() const { return settings_; }
  int sms() const { return target_.sms; }
  bool records() const { return plan_ != nullptr; }
  bool is_self_check() const { return !records() && stream_->is_self_check(); }
  runtime::Stream& stream() const { return *stream_; }  // unless it records

  // A self-check plans for a small GPU, so that each CTA works through several tiles, and sums
  // in short parts, so that small problems have several.
  void plan_for(int sms) { target_.sms = sms; }
  kernels::u32 part_steps() const { return is_self_check() ? 16 : kernels::kPartSteps; }

  // Each of `families`, best first, adds its kernels.
  template <class Interface>
  Ranking<Interface> rank(const auto& problem, auto... families) const {
    Ranking<Interface> ranking = {target_, settings_};
    ranking.candidates.reserve(kUsualCandidates);
    (families(ranking, problem), ...);
    return ranking;
  }

  // The best candidate that proves itself, or null.
  template <class Interface>
  const Interface* find(const Ranking<Interface>& ranking, const Kernel* beside = nullptr) {
    return static_cast<const Interface*>(find_among(ranking.candidates, beside));
  }

  // The same, but it throws if there is none.
  template <class Interface>
  const Interface& choose(const Ranking<Interface>& ranking, const Kernel* beside = nullptr) {
    const Interface* const kernel = find(ranking, beside);
    if (kernel == nullptr) refuse(ranking.candidates);
    return *kernel;
  }

  // For a call with nothing to compute, whose plan still names a kernel.
  template <class Interface>
  void skip(const Ranking<Interface>& ranking) {
    if (records()) choose(ranking);
  }

  // Loads and checks an auxiliary kernel ahead of its launch.
  void admit(const Kernel& kernel) {
    if (!records()) loaded(kernel);
  }

  // Records candidates that stand behind those of another ranking.
  void pass_over(std::span<const Candidate> candidates);

  void* scratch(std::size_t bytes);
  TensorView scratch(DType dtype, std::initializer_list<int64_t> shape);
  kernels::u32* counters() { return records() ? nullptr : stream_->counters(); }

  kernels::TensorMap tensor_map(const TensorView& tensor, bool sliding, int box_rows,
                                int box_columns, runtime::Fetch fetch = {}) const {
    if (records()) return {};
    return runtime::tensor_map(gpu_->arch, tensor, sliding, box_rows, box_columns, fetch);
  }

  // A kernel that was not chosen from a ranking is auxiliary, and a plan says what its `job` is.
  template <class Params>
  void launch(const Kernel& kernel, Grid grid, Params params, const char* job = "") {
    if (records()) return note(kernel, job);
    // A kernel that started early would wait on the very SMs that are to stay free.
    if (settings_.sm_margin > 0 && !is_self_check())
      grid.start = runtime::Kernel::Start::after_previous;
    loaded(kernel).launch(*stream_, grid.ctas, &params, grid.start, grid.cluster_size);
  }

  // Records the launch of a kernel. The first of those that were chosen is the plan's main one.
  void note(const Kernel& kernel, const char* job = "");

 private:
  friend Plan record(std::string, Device, const TargetOverride&, const Settings&,
                     const std::function<void(Launches&)>&);

  static constexpr std::size_t kUsualCandidates = 12;

  struct Chosen {
    const Kernel* kernel;
    const runtime::Kernel* loaded;
    std::string_view reason;
  };

  const Kernel* find_among(std::span<const Candidate> candidates, const Kernel* beside);
  [[noreturn]] void refuse(std::span<const Candidate> candidates) const;
  const runtime::Kernel& loaded(const Kernel& kernel);

  Target target_;
  const Settings& settings_;
  runtime::Stream* stream_ = nullptr;
  const runtime::Gpu* gpu_ = nullptr;
  Plan* plan_ = nullptr;
  std::vector<Chosen> chosen_;
};

// Calls `work(launches)` on the caller's stream, while its context is current.
template <class Work>
void launch(Device device, const Execution& execution, Work work) {
  const runtime::CurrentGpu current(device.index, execution.stream);
  runtime::Stream stream(current.gpu(), execution.stream, &execution.scratch);
  Launches launches(stream, execution.settings);
  work(launches);
}

// What `work` would do on the device, or on the machine that is `wanted`.
Plan record(std::string problem, Device device, const TargetOverride& wanted,
            const Settings& settings, const std::function<void(Launches&)>& work);

}  // namespace truetile::dispatch

// The GPU side of the operations, beside truetile::cpu.
namespace truetile::gpu {

using dispatch::AuxiliaryKernel, dispatch::Kernel, dispatch::KernelList, dispatch::KernelSpec;
using dispatch::Launches, dispatch::Ranking, dispatch::variant_of;
using Start = runtime::Kernel::Start;

}  // namespace truetile::gpu
