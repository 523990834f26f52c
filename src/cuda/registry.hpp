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

  // Calls `admit` once for each context, configuration and kernel that it runs `beside`. Different
  // kernels are admitted in parallel.
  template <class Admit>
  const Admission& get(const runtime::Gpu& gpu, const Config& config, Admit admit,
                       const runtime::Kernel* beside = nullptr) {
    Entry& entry = entry_of({&gpu, config, beside});
    if (!entry.decided) {
      const std::scoped_lock lock(entry.deciding);
      if (!entry.decided) entry.admission = admit();
      entry.decided = true;
    }
    return entry.admission;
  }

  // Empty unless the kernel has been tried and refused, in any context of the GPU.
  std::string failure(const runtime::Gpu& gpu, const Config& config) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.key.gpu->index() == gpu.index() && entry.key.config == config && entry.decided &&
             !entry.admission.kernel;
    });
    return found != entries_.end() ? found->admission.failure : "";
  }

 private:
  struct Key {
    const runtime::Gpu* gpu;
    Config config;
    const runtime::Kernel* beside;

    bool operator==(const Key&) const = default;
  };

  struct Entry {
    explicit Entry(const Key& key) : key(key) {}

    Key key;
    std::mutex deciding;
    std::atomic<bool> decided = false;
    Admission admission;
  };

  Entry& entry_of(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    return found != entries_.end() ? *found : entries_.emplace_back(key);
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
};

template <class Config>
std::string known_failure(const runtime::Gpu& gpu, const Config& config) {
  return Registry<Config>::shared().failure(gpu, config);
}

template <class Config>
struct Proven {
  Config config;
  const runtime::Kernel& kernel;
};

// The best candidate that passes `self_check(config, kernel, stream)`.
template <class Config, class Check>
std::optional<Proven<Config>> find_proven(runtime::Stream& stream,
                                          const plan::Ranking<Config>& ranking, Check self_check,
                                          const runtime::Kernel* beside = nullptr) {
  for (const plan::Candidate<Config>& candidate : ranking) {
    if (!candidate.objection.empty()) continue;
    const Config& config = candidate.config;
    const Admission& admission = Registry<Config>::shared().get(
        stream.gpu(), config,
        [&] {
          return admit(stream, plan::spec_of(config), std::bind_front(self_check, config), beside);
        },
        beside);
    if (admission.kernel) return Proven<Config>{config, *admission.kernel};
  }
  return {};
}

// The same, but throws if there is none.
template <class Config, class Check>
Proven<Config> first_proven(runtime::Stream& stream, const plan::Ranking<Config>& ranking,
                            Check self_check, const runtime::Kernel* beside = nullptr) {
  if (const auto proven = find_proven(stream, ranking, self_check, beside)) return *proven;
  const runtime::Gpu& gpu = stream.gpu();
  std::string refusals;
  for (const auto& [config, reason, objection] : ranking) {
    refusals +=
        text("\n  ", plan::spec_of(config).name, ": ", objection, known_failure(gpu, config));
  }
  fail<Unsupported>("no kernel can serve this call on ", gpu.name(), " (",
                    plan::describe(target_of(gpu)), "):", refusals);
}

inline const runtime::Kernel& proven_helper(runtime::Stream& stream, plan::Helper helper,
                                            const SelfCheck& self_check) {
  const auto check = [&](plan::Helper, const runtime::Kernel& kernel, runtime::Stream& side) {
    return self_check(kernel, side);
  };
  const std::string_view objection =
      plan::objection(plan::traits_of(helper), target_of(stream.gpu()), {});
  return first_proven(stream, plan::Ranking<plan::Helper>{{helper, {}, objection}}, check).kernel;
}

// A helper that is only ever launched beside a main kernel, whose self-check proves the two
// together.
inline const runtime::Kernel& companion(runtime::Stream& stream, plan::Helper helper) {
  return proven_helper(stream, helper, [](const auto&...) { return std::string(); });
}

}  // namespace truetile::cuda
