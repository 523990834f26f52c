#include "dispatch/approval.hpp"

#include <map>
#include <mutex>

#include "base/text.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/sources.hpp"
#include "runtime/toolchain.hpp"

namespace truetile::dispatch {
namespace {

std::mutex approvals_mutex;
std::map<std::pair<std::string, int>, Approvals> known_approvals;  // by model and architecture

// Each job has an entry of its own, so that runs of verify on different jobs cannot undo each
// other.
std::string approval_label(std::size_t job) { return text("sm100_", kJobNames[job], ".verdict"); }

// The GEMM is timed against cuBLASLt, so the choice of that counts too.
std::string approval_key(const runtime::Gpu& gpu, std::size_t job) {
  return text(
      kJobNames[job], "\n", gpu.name, "\nsm_", gpu.arch, "\ndriver ", runtime::driver_version(),
      " ", runtime::read_file("/proc/driver/nvidia/version").value_or(""), "\nNVRTC ",
      runtime::Toolchain::get().version, " ", environment("TRUETILE_NVRTC_FLAGS").value_or(""),
      "\ncuBLASLt ", environment("TRUETILE_CUBLASLT").value_or(""), "\nall sources ",
      runtime::sources_digest(), " ", runtime::host_sources_digest());
}

bool is_approved(const runtime::Gpu& gpu, std::size_t job) {
  return runtime::DiskCache::shared().load(approval_label(job), approval_key(gpu, job)) ==
         "approved";
}

Approvals& approvals_in_memory(const runtime::Gpu& gpu) {
  const std::pair model(gpu.name, gpu.arch);
  if (const auto found = known_approvals.find(model); found != known_approvals.end())
    return found->second;
  Approvals approvals = {};
  for (std::size_t job = 0; job < approvals.size(); ++job) approvals[job] = is_approved(gpu, job);
  return known_approvals[model] = approvals;
}

}  // namespace

Approvals approvals_of(const runtime::Gpu& gpu) {
  const std::scoped_lock lock(approvals_mutex);
  return approvals_in_memory(gpu);
}

void record_approval(const runtime::Gpu& gpu, Job job, bool approved) {
  const auto index = static_cast<std::size_t>(job);
  const std::scoped_lock lock(approvals_mutex);
  if (approved != is_approved(gpu, index)) {
    runtime::DiskCache(runtime::folder_or_cache({}))
        .store_or_throw(approval_label(index), approval_key(gpu, index),
                        approved ? "approved" : "withdrawn");
  }
  approvals_in_memory(gpu)[index] = approved;
}

}  // namespace truetile::dispatch
