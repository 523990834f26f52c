#include "dispatch/approval.hpp"

#include <map>
#include <mutex>

#include "base/text.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"
#include "runtime/toolchain.hpp"

namespace truetile::dispatch {
namespace {

constexpr const char* kApprovalsLabel = "sm100.verdict";

std::mutex approvals_mutex;
std::map<std::pair<std::string, int>, Approvals> known_approvals;  // by model and architecture

std::string approvals_key(const runtime::Gpu& gpu) {
  return text(gpu.name, "\nsm_", gpu.arch, "\ndriver ", runtime::driver_version(), "\nNVRTC ",
              runtime::Toolchain::get().version, " ",
              environment("TRUETILE_NVRTC_FLAGS").value_or(""), "\nall sources ",
              runtime::sources_digest(), " ", runtime::host_sources_digest());
}

Approvals read_approvals(const runtime::Gpu& gpu) {
  const std::string names =
      runtime::DiskCache::shared().load(kApprovalsLabel, approvals_key(gpu)).value_or("");
  Approvals approvals = {};
  for (std::size_t job = 0; job < approvals.size(); ++job)
    approvals[job] = names.find(kJobNames[job]) != std::string::npos;
  return approvals;
}

}  // namespace

Approvals approvals_of(const runtime::Gpu& gpu) {
  const std::scoped_lock lock(approvals_mutex);
  const std::pair model(gpu.name, gpu.arch);
  const auto found = known_approvals.find(model);
  return found != known_approvals.end() ? found->second
                                        : known_approvals[model] = read_approvals(gpu);
}

void record_approvals(const runtime::Gpu& gpu, const Approvals& approvals) {
  const std::scoped_lock lock(approvals_mutex);
  if (approvals != read_approvals(gpu)) {
    std::string names;
    for (std::size_t job = 0; job < approvals.size(); ++job) {
      if (approvals[job]) names += text(kJobNames[job], "\n");
    }
    runtime::DiskCache(runtime::folder_or_cache({}))
        .store_or_throw(kApprovalsLabel, approvals_key(gpu), names);
  }
  known_approvals[{gpu.name, gpu.arch}] = approvals;
}

}  // namespace truetile::dispatch
