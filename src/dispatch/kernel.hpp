// A kernel as the host sees it, and its way to serving: compile, load, self-check.
#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "dispatch/family.hpp"
#include "runtime/compiler.hpp"
#include "runtime/kernel.hpp"

namespace truetile::dispatch {

class Launches;

// What it takes to compile and launch one kernel.
struct KernelSpec {
  std::string name;
  std::string header;  // under kernels/
  std::string type;    // a struct there with a static run(params)
  std::string params;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_size = 1;
  int ctas_per_sm = 1;  // for which registers must be left
};

// One variant of a kernel. Each lives as long as the process. An operation derives an interface
// from this, which one file for each family implements.
class Kernel {
 public:
  struct Admission {
    std::optional<runtime::Kernel> loaded;
    std::string failure;  // why there is none
  };

  explicit Kernel(Traits traits) : traits(traits) {}
  virtual ~Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  virtual KernelSpec spec() const = 0;

  // Runs small, awkward problems and says what was wrong with the results; empty if nothing. A
  // kernel that overlaps another is checked `beside` it.
  virtual std::string check(Launches& launches, const Kernel* beside) const = 0;

  runtime::Program program(const Target& target) const;

  // Decided once for each context and kernel beside it, with a warning if it is a refusal.
  // Trouble that is not the kernel's, such as a full GPU or a fault in earlier work, is thrown and
  // decides nothing. A kernel that hangs or faults throws too, and later processes refuse it.
  const Admission& admission(Launches& caller, const Kernel* beside = nullptr) const;

  // Empty unless the kernel has been tried and refused, in any context of the GPU.
  std::string known_failure(const runtime::Gpu& gpu) const;

  const Traits traits;

 protected:
  virtual Admission load_and_check(Launches& caller, const Kernel* beside) const;

 private:
  struct Decision {
    Decision(const runtime::Gpu* gpu, const Kernel* beside) : gpu(gpu), beside(beside) {}

    const runtime::Gpu* gpu;
    const Kernel* beside;
    std::mutex deciding = {};
    std::atomic<bool> decided = false;
    Admission admission = {};
  };

  mutable std::mutex mutex_;
  mutable std::list<Decision> decisions_;
};

// The one kernel of a class that has this `config`.
template <class Variant, class Config>
const Variant& variant_of(const Config& config) {
  static std::mutex mutex;
  static std::list<Variant> variants;
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find(variants, config, &Variant::config);
  return found != variants.end() ? *found : variants.emplace_back(config);
}

// A small kernel with one variant. Without a self-check of its own, it is proved by that of the
// main kernels, whose cases launch it.
class AuxiliaryKernel final : public Kernel {
 public:
  struct Source {
    const char* name;
    const char* header;
    const char* type;
    const char* params;
    int threads;
    std::string (*check)(Launches&) = nullptr;
    const Family& family = kPortable;
    int ctas_per_sm = 1;
    int shared_bytes = 0;
  };

  explicit AuxiliaryKernel(const Source& source) noexcept
      : Kernel({source.family}), source_(source) {}

  KernelSpec spec() const override {
    return {.name = source_.name,
            .header = source_.header,
            .type = source_.type,
            .params = source_.params,
            .threads = source_.threads,
            .shared_bytes = source_.shared_bytes,
            .ctas_per_sm = source_.ctas_per_sm};
  }
  std::string check(Launches& launches, const Kernel* /*beside*/) const override {
    return source_.check != nullptr ? source_.check(launches) : "";
  }

 private:
  Source source_;
};

struct Candidate {
  const Kernel* kernel;
  std::string_view reason;     // for its place in the ranking
  std::string_view objection;  // if not empty, it must not be used
};

// Best first. The first candidate that has no objection and proves itself serves the call.
template <class Interface>
struct Ranking {
  const Target& target;
  const Settings& settings;
  std::vector<Candidate> candidates = {};

  // `misfit` says why the kernel cannot serve this problem, if it cannot.
  void add(const Interface& kernel, std::string_view reason, std::string_view misfit = {}) {
    std::string_view barred = objection(kernel.traits, target, settings);
    if (barred.empty())
      barred = misfit.empty() ? reservation(kernel.traits, target, settings) : misfit;
    candidates.push_back({&kernel, reason, barred});
  }

  // GPUs before a family's own spend no time on ranking its kernels.
  bool is_for(const Family& family) const { return target.arch >= family.archs[0]; }

  const Interface& operator[](std::size_t place) const {
    return static_cast<const Interface&>(*candidates[place].kernel);
  }
};

// The kernels that an operation may launch on a target.
struct KernelList {
  const Target& target;
  const Settings& settings;
  std::vector<const Kernel*> kernels = {};

  bool allows(const Traits& traits) const { return objection(traits, target, settings).empty(); }

  void add(const auto&... more) {
    for (const Kernel* const kernel : {static_cast<const Kernel*>(&more)...}) {
      if (allows(kernel->traits) && std::ranges::count(kernels, kernel) == 0)
        kernels.push_back(kernel);
    }
  }
};

// As `truetile warm --only` takes them. These three are defined in ops/operations.cpp.
std::vector<std::string> operation_names();
std::vector<const Kernel*> kernels_of(const std::vector<std::string>& operations,
                                      const Target& target, const Settings& settings);
std::vector<const Kernel*> all_kernels(const Target& target, const Settings& settings = {});

}  // namespace truetile::dispatch
