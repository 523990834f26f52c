#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

#include "base/text.hpp"
#include "cpu/parallel.hpp"
#include "dispatch/kernel.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"
#include "runtime/toolchain.hpp"
#include "runtime/warm_folder.hpp"
#include "truetile/system.hpp"

namespace truetile {
namespace {

using runtime::Compiler;

struct Job {
  std::string kernel;
  std::string arch;
  runtime::Program program;
};

std::vector<std::string> chosen_operations(const WarmOptions& options) {
  const std::vector<std::string> known = dispatch::operation_names();
  for (const std::string& operation : options.operations) {
    if (std::ranges::find(known, operation) != known.end()) continue;
    std::string names;
    for (const std::string& name : known) names += text(names.empty() ? "'" : ", '", name, "'");
    fail("operations has '", operation, "'; ", names, " are accepted");
  }
  return options.operations.empty() ? known : options.operations;
}

std::vector<int> chosen_archs(const WarmOptions& options) {
  if (options.archs.empty()) fail("archs is empty; names such as 'sm_90' are accepted");
  std::vector<int> archs;
  for (const std::string& name : options.archs) {
    const int arch = dispatch::parse_arch(name);
    if (arch < dispatch::kOldestArch) fail("arch is '", name, "'; 'sm_80' and later are accepted");
    if (std::ranges::find(archs, arch) == archs.end()) archs.push_back(arch);
  }
  return archs;
}

std::vector<Job> jobs_of(const WarmOptions& options) {
  const std::vector<std::string> operations = chosen_operations(options);
  std::vector<std::string> unmatched = options.match;
  const auto wanted = [&](const dispatch::Kernel& candidate) {
    if (dynamic_cast<const dispatch::AuxiliaryKernel*>(&candidate) != nullptr) return true;
    const std::string kernel = candidate.spec().name;
    const auto in_name = [&](const std::string& part) {
      return kernel.find(part) != std::string::npos;
    };
    std::erase_if(unmatched, in_name);
    return options.match.empty() || std::ranges::any_of(options.match, in_name);
  };

  std::vector<Job> jobs;
  for (const int arch : chosen_archs(options)) {
    const Compiler& nvrtc = Compiler::get();
    const dispatch::Target target = {
        .arch = arch,
        .compiler = dispatch::require_compiler(nvrtc.version(), nvrtc.path()),
        .ptx_arch = dispatch::choose_ptx_arch(arch, nvrtc.architectures(), options.ptx)};
    for (const auto* kernel :
         dispatch::kernels_of(operations, target, {.kernels = options.kernels})) {
      if (wanted(*kernel))
        jobs.push_back({kernel->spec().name, dispatch::arch_name(arch), kernel->program(target)});
    }
  }
  if (!unmatched.empty()) {
    fail("match has '", unmatched.front(),
         "'; part of the name of one of these operations' main kernels is accepted");
  }
  return jobs;
}

// Works through the jobs on any number of threads.
class Warmer {
 public:
  Warmer(std::vector<Job> jobs, const WarmOptions& options, const std::filesystem::path& folder)
      : jobs_(std::move(jobs)), keeps_failures_(options.folder.has_value()), folder_(folder) {}

  std::size_t size() const { return jobs_.size(); }

  void work(const WarmProgress& progress) {
    try {
      for (std::size_t index = next_++; index < size(); index = next_++) {
        make(jobs_[index]);
        ++done_;
        if (progress) progress(done_, size());
      }
    } catch (...) {
      next_ = size();
      const std::scoped_lock lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }

  // Once every thread has ended.
  WarmReport report() const {
    if (error_) std::rethrow_exception(error_);
    return {.folder = folder_.directory().string(),
            .compiler = Compiler::get().version(),
            .compiled = compiled_,
            .already_there = already_there_,
            .failures = failures_};
  }

 private:
  void make(const Job& job) {
    const std::string label = runtime::image_label(job.kernel, job.program);
    const std::string key = runtime::cache_key(Compiler::get().version(), job.program);
    if (folder_.load(label, key)) {
      ++already_there_;
      return;
    }
    try {
      folder_.store_or_throw(label, key, Compiler::get().compile(job.program).image);
      ++compiled_;
    } catch (const runtime::CompileError& error) {
      if (keeps_failures_)
        folder_.store_or_throw(runtime::failure_label(job.kernel), key, error.what());
      const std::scoped_lock lock(mutex_);
      failures_.push_back(text(job.kernel, " for ", job.arch, ": ", error.what()));
    }
  }

  std::vector<Job> jobs_;
  bool keeps_failures_;
  runtime::DiskCache folder_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<std::size_t> done_ = 0;
  std::atomic<int> compiled_ = 0;
  std::atomic<int> already_there_ = 0;
  std::mutex mutex_;
  std::vector<std::string> failures_;
  std::exception_ptr error_;
};

}  // namespace

std::vector<std::string> warm_operations() { return dispatch::operation_names(); }

WarmReport warm(const WarmOptions& options, const WarmProgress& progress) {
  if (options.jobs < 0) fail("jobs is ", options.jobs, "; 0 and positive numbers are accepted");
  const std::filesystem::path folder = runtime::folder_or_cache(options.folder);
  Warmer warmer(jobs_of(options), options, folder);
  if (options.folder) {
    const Compiler& nvrtc = Compiler::get();
    runtime::WarmManifest{nvrtc.version(), runtime::sources_digest(), nvrtc.architectures()}.claim(
        folder);
  }
  const std::size_t threads =
      std::min<std::size_t>(options.jobs > 0 ? options.jobs : cpu::allowed_cores(), warmer.size());
  {
    std::vector<std::jthread> others;
    while (others.size() + 1 < threads) others.emplace_back([&] { warmer.work({}); });
    warmer.work(progress);
  }
  return warmer.report();
}

}  // namespace truetile
