// Filling, surveying and clearing a folder of kernels.
#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>

#include "base/text.hpp"
#include "cpu/parallel.hpp"
#include "dispatch/kernel.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"
#include "runtime/toolchain.hpp"
#include "truetile/system.hpp"

namespace truetile {
namespace {

namespace fs = std::filesystem;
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

CacheContents survey(const fs::path& folder, const runtime::DiskCache::Listing& listing) {
  CacheContents contents = {.folder = folder.string(), .other_files = listing.others};
  if (const auto manifest = runtime::WarmManifest::read(folder))
    contents.warmed_by = manifest->compiler;
  for (const fs::path& path : listing.own) {
    std::error_code gone;
    const std::uintmax_t bytes = fs::file_size(path, gone);
    if (gone) continue;
    ++contents.files;
    contents.bytes += static_cast<std::int64_t>(bytes);
    if (path.extension() == ".cubin" || path.extension() == ".ptx") ++contents.kernels;
    if (path.extension() == ".verdict") ++contents.verdicts;
  }
  return contents;
}

// The cache need not exist yet, but a folder that the caller names must.
fs::path existing(const std::optional<std::string>& folder) {
  if (std::error_code error; folder && !fs::is_directory(*folder, error)) {
    fail("folder is '", *folder, "'; an existing folder is accepted");
  }
  return runtime::folder_or_cache(folder);
}

}  // namespace

std::vector<std::string> warm_operations() { return dispatch::operation_names(); }

WarmReport warm(const WarmOptions& options, const WarmProgress& progress) {
  if (options.jobs < 0) fail("jobs is ", options.jobs, "; 0 and positive numbers are accepted");
  const runtime::DiskCache folder(runtime::folder_or_cache(options.folder));
  const std::vector<Job> jobs = jobs_of(options);
  const Compiler& nvrtc = Compiler::get();
  if (options.folder) {
    const runtime::WarmManifest manifest = {nvrtc.version(), runtime::sources_digest(),
                                            nvrtc.architectures()};
    manifest.claim(folder.directory());
  }

  WarmReport report = {folder.directory().string(), nvrtc.version()};
  std::mutex mutex;
  const auto make = [&](const Job& job) {
    const std::string label = runtime::image_label(job.kernel, job.program);
    const std::string key = runtime::cache_key(nvrtc.version(), job.program);
    try {
      const bool present = folder.load(label, key).has_value();
      if (!present) folder.store_or_throw(label, key, nvrtc.compile(job.program).image);
      const std::scoped_lock lock(mutex);
      ++(present ? report.already_there : report.compiled);
    } catch (const runtime::CompileError& error) {
      if (options.folder)
        folder.store_or_throw(runtime::failure_label(job.kernel), key, error.what());
      const std::scoped_lock lock(mutex);
      report.failures.push_back(text(job.kernel, " for ", job.arch, ": ", error.what()));
    }
  };
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> done = 0;
  const auto work = [&](const WarmProgress& tell) {
    try {
      for (std::size_t index = next++; index < jobs.size(); index = next++) {
        make(jobs[index]);
        ++done;
        if (tell) tell(done, jobs.size());
      }
    } catch (...) {
      next = jobs.size();  // stops the other threads
      throw;
    }
  };
  const auto threads =
      std::min<std::size_t>(options.jobs > 0 ? options.jobs : cpu::allowed_cores(), jobs.size());
  std::vector<std::future<void>> others;
  while (others.size() + 1 < threads)
    others.push_back(std::async(std::launch::async, work, WarmProgress{}));
  work(progress);
  for (std::future<void>& other : others) other.get();
  return report;
}

std::string cache_directory() { return runtime::DiskCache::shared().directory().string(); }

CacheContents cache_contents(const std::optional<std::string>& folder) {
  const fs::path path = existing(folder);
  return survey(path, runtime::DiskCache(path).list());
}

CacheContents clear_cache(const std::optional<std::string>& folder) {
  const fs::path path = existing(folder);
  if (!folder && runtime::WarmManifest::read(path)) {
    fail("folder is not given, and the cache ", path, " is a warmed folder; name it to clear it");
  }
  const runtime::DiskCache::Listing listing = runtime::DiskCache(path).list();
  CacheContents removed = survey(path, listing);
  for (const fs::path& file : listing.own) {
    std::error_code error;
    fs::remove(file, error);
    if (error) fail<Error>(file, " cannot be deleted (", error.message(), ")");
  }
  return removed;
}

}  // namespace truetile
