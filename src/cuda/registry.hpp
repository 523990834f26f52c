// The kernels that this process has tried. Launchers get kernels from here and nowhere else.
#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <string>

#include "base/text.hpp"
#include "cuda/admission.hpp"
#include "plan/catalogue.hpp"

namespace truetile::cuda {

template <class Config>
class Registry {
 public:
  static Registry& shared() {
    static Registry registry;
    return registry;
  }

  // Calls `admit` once for each GPU and configuration. Different kernels are admitted in parallel.
  template <class Admit>
  const Admission& get(int gpu, const Config& config, Admit admit) {
    Entry& entry = entry_of(gpu, config);
    if (!entry.decided) {
      const std::scoped_lock lock(entry.deciding);
      if (!entry.decided) entry.admission = admit();
      entry.decided = true;
    }
    return entry.admission;
  }

  // Empty unless the kernel has been tried and refused.
  std::string failure(int gpu, const Config& config) {
    const Entry& entry = entry_of(gpu, config);
    return entry.decided ? entry.admission.failure : "";
  }

 private:
  struct Entry {
    Entry(int gpu, const Config& config) : gpu(gpu), config(config) {}

    int gpu;
    Config config;
    std::mutex deciding;
    std::atomic<bool> decided = false;
    Admission admission;
  };

  Entry& entry_of(int gpu, const Config& config) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(
        entries_, [&](const Entry& entry) { return entry.gpu == gpu && entry.config == config; });
    return found != entries_.end() ? *found : entries_.emplace_back(gpu, config);
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
};

template <class Config>
std::string known_failure(const runtime::Gpu& gpu, const Config& config) {
  return Registry<Config>::shared().failure(gpu.index(), config);
}

template <class Config>
struct Proven {
  Config config;
  const runtime::Kernel& kernel;
};

// The best candidate that passes `self_check(config, kernel, stream)`.
template <class Config, class Check>
std::optional<Proven<Config>> find_proven(const runtime::Gpu& gpu,
                                          const plan::Ranking<Config>& ranking, Check self_check) {
  for (const plan::Candidate<Config>& candidate : ranking) {
    if (!candidate.objection.empty()) continue;
    const Config& config = candidate.config;
    const Admission& admission = Registry<Config>::shared().get(gpu.index(), config, [&] {
      return admit(gpu, plan::spec_of(config), std::bind_front(self_check, config));
    });
    if (admission.kernel) return Proven<Config>{config, *admission.kernel};
  }
  return {};
}

// The same, but throws if there is none.
template <class Config, class Check>
Proven<Config> first_proven(const runtime::Gpu& gpu, const plan::Ranking<Config>& ranking,
                            Check self_check) {
  if (const auto proven = find_proven(gpu, ranking, self_check)) return *proven;
  std::string refusals;
  for (const auto& [config, reason, objection] : ranking) {
    refusals +=
        text("\n  ", plan::spec_of(config).name, ": ", objection, known_failure(gpu, config));
  }
  fail<Unsupported>("no kernel can serve this call on ", gpu.name(), " (",
                    plan::describe(target_of(gpu)), "):", refusals);
}

inline const runtime::Kernel& proven_helper(const runtime::Gpu& gpu, plan::Helper helper,
                                            const SelfCheck& self_check) {
  const auto check = [&](plan::Helper, const runtime::Kernel& kernel, runtime::Stream& stream) {
    return self_check(kernel, stream);
  };
  const std::string_view objection = plan::objection(plan::traits_of(helper), target_of(gpu), {});
  return first_proven(gpu, plan::Ranking<plan::Helper>{{helper, {}, objection}}, check).kernel;
}

// A helper that is only ever launched beside a main kernel, whose self-check proves the two
// together.
inline const runtime::Kernel& companion(const runtime::Gpu& gpu, plan::Helper helper) {
  return proven_helper(gpu, helper, [](const auto&...) { return std::string(); });
}

}  // namespace truetile::cuda
