#include "runtime/marker.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <random>

#include "base/text.hpp"
#include "runtime/disk_cache.hpp"

namespace truetile::runtime {
namespace {

constexpr std::string_view kMarkerStart = "in progress on ";

std::string start_of_own_markers() {
  return text(kMarkerStart, read_file("/proc/sys/kernel/random/boot_id").value_or(""));
}

}  // namespace

FileLock::FileLock(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDWR | O_CLOEXEC)),
      held_(descriptor_ >= 0 && flock(descriptor_, LOCK_EX | LOCK_NB) == 0) {}

FileLock::~FileLock() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::string new_marker() { return text(start_of_own_markers(), std::random_device()()); }

bool is_marker(const std::string& value) { return value.starts_with(kMarkerStart); }

// A shared folder may not carry another machine's locks, so there only age tells.
bool is_abandoned(const std::string& marker, const std::filesystem::path& path) {
  constexpr std::chrono::minutes kLongestWork(10);
  std::error_code gone;
  const auto written = std::filesystem::last_write_time(path, gone);
  if (gone) return false;
  return std::filesystem::file_time_type::clock::now() - written > kLongestWork ||
         (marker.starts_with(start_of_own_markers()) && FileLock(path).held());
}

}  // namespace truetile::runtime
