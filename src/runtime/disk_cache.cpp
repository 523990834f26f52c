#include "runtime/disk_cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <fstream>
#include <random>
#include <tuple>

#include "base/text.hpp"

namespace truetile::runtime {
namespace {

namespace fs = std::filesystem;

// Empty if the environment names no folder.
fs::path default_directory() {
  if (const auto chosen = environment("TRUETILE_CACHE_DIR")) return fs::absolute(*chosen);
  if (const auto xdg = environment("XDG_CACHE_HOME")) return fs::path(*xdg) / "truetile";
  if (const auto home = environment("HOME")) return fs::path(*home) / ".cache" / "truetile";
  return {};
}

constexpr std::string_view kFirstLine = "truetile cache entry 1\n";

// An entry is this header, the value, and the digest of both.
std::string header_of(const std::string& key) {
  return text(kFirstLine, key.size(), "\n", key, "\n");
}

// A lock on a file, which the system drops when the process ends, however it ends.
struct FileLock {
  explicit FileLock(const fs::path& path)
      : descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC)),
        held(descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) == 0) {}
  ~FileLock() {
    if (descriptor >= 0) close(descriptor);
  }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

  const int descriptor;
  const bool held;
};

// A process that does something that may kill it leaves a marker in place of the entry, and keeps
// that file locked.
constexpr std::string_view kMarkerStart = "in progress on ";

std::string start_of_own_markers() {
  return text(kMarkerStart, read_file("/proc/sys/kernel/random/boot_id").value_or(""));
}

// Whether the writer of `marker`, which was read from `path`, has let go of it. That is its death,
// unless the file has been replaced since.
// A shared folder may not carry another machine's locks, so there only age tells.
bool is_abandoned(const std::string& marker, const fs::path& path) {
  constexpr std::chrono::minutes kLongestWork(10);
  std::error_code gone;
  const auto written = fs::last_write_time(path, gone);
  if (gone) return false;
  return fs::file_time_type::clock::now() - written > kLongestWork ||
         (marker.starts_with(start_of_own_markers()) && FileLock(path).held);
}

// With a `lock`, the file is locked before it appears.
std::error_code publish(const fs::path& path, const std::string& key, const std::string& value,
                        std::optional<FileLock>* lock = nullptr) {
  if (path.empty()) return std::make_error_code(std::errc::no_such_file_or_directory);
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return error;

  // Process ids repeat across the containers that may share the folder.
  std::random_device random;
  const fs::path draft = text(path.string(), ".", random(), random(), ".draft");
  std::ofstream file(draft, std::ios::binary);
  const std::string body = header_of(key) + value;
  file << body << digest(body);
  file.close();
  if (file) {
    if (lock != nullptr) lock->emplace(draft);
    fs::rename(draft, path, error);
  } else {
    error.assign(errno != 0 ? errno : EIO, std::generic_category());
  }
  std::error_code already_gone;
  fs::remove(draft, already_gone);
  return error;
}

bool is_own(const fs::directory_entry& entry) {
  const std::string name = entry.path().filename();
  const std::size_t digits = digest("").size();
  std::error_code gone;
  if (name.find_first_not_of("0123456789abcdef") != digits || name[digits] != '-' ||
      !fs::is_regular_file(entry.symlink_status(gone))) {
    return false;
  }
  std::ifstream file(entry.path(), std::ios::binary);
  if (!file) return false;
  std::string start(kFirstLine.size(), '\0');
  file.read(start.data(), std::ssize(start));
  start.resize(file.gcount());
  // A writer may be killed before its first line is out.
  return start == kFirstLine || (name.ends_with(".draft") && kFirstLine.starts_with(start));
}

}  // namespace

std::string digest(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  std::string hex(16, '0');
  for (auto digit = hex.rbegin(); digit != hex.rend(); ++digit, hash >>= 4) {
    *digit = "0123456789abcdef"[hash & 15];
  }
  return hex;
}

fs::path folder_or_cache(const std::optional<std::string>& folder) {
  if (folder && folder->empty()) fail("folder is ''; the path of a folder is accepted");
  if (folder) return fs::absolute(*folder);
  if (DiskCache::shared().directory().empty()) {
    fail<Unsupported>("there is no kernel cache; set TRUETILE_CACHE_DIR");
  }
  return DiskCache::shared().directory();
}

std::optional<std::string> read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  return text(file.rdbuf());
}

DiskCache& DiskCache::shared() {
  static DiskCache cache(default_directory(), !environment("TRUETILE_WARM_DIR"));
  return cache;
}

fs::path DiskCache::path_of(const std::string& label, const std::string& key) const {
  return directory_.empty() ? fs::path() : directory_ / text(digest(key), "-", label);
}

std::optional<std::string> DiskCache::load(const std::string& label, const std::string& key) const {
  const std::string entry = read_file(path_of(label, key)).value_or("");
  const std::string header = header_of(key);
  const std::size_t digest_size = digest("").size();
  if (entry.size() < header.size() + digest_size || !entry.starts_with(header)) return std::nullopt;
  const std::string_view body(entry.data(), entry.size() - digest_size);
  if (!entry.ends_with(digest(body))) return std::nullopt;
  return std::string(body.substr(header.size()));
}

std::string DiskCache::get_or_risk(const std::string& label, const std::string& key,
                                   const std::function<std::string()>& make,
                                   const std::string& if_fatal) {
  const fs::path path = path_of(label, key);
  if (const auto found = load(label, key)) {
    if (!found->starts_with(kMarkerStart)) return *found;
    if (is_abandoned(*found, path) && load(label, key) == found) return if_fatal;
  }
  const std::string marker = text(start_of_own_markers(), std::random_device()());
  std::optional<FileLock> lock;
  std::ignore = publish(path, key, marker, &lock);
  try {
    std::string value = make();
    store(label, key, value);
    return value;
  } catch (...) {
    if (std::error_code gone; load(label, key) == marker) fs::remove(path, gone);
    throw;
  }
}

void DiskCache::store_or_throw(const std::string& label, const std::string& key,
                               const std::string& value) const {
  if (const std::error_code error = publish(path_of(label, key), key, value)) {
    fail("folder is ", directory_, ", which cannot be written (", error.message(),
         "); a writable folder is accepted");
  }
}

DiskCache::Listing DiskCache::list() const {
  Listing listing;
  std::error_code error;
  for (fs::directory_iterator entry(directory_, error), end; entry != end; entry.increment(error)) {
    if (is_own(*entry)) {
      listing.own.push_back(entry->path());
    } else {
      ++listing.others;
    }
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    fail<Error>("the folder ", directory_, " cannot be read (", error.message(), ")");
  }
  return listing;
}

void DiskCache::store(const std::string& label, const std::string& key, const std::string& value) {
  const std::error_code error = publish(path_of(label, key), key, value);
  if (error && warns_.exchange(false)) {
    warn(text("the kernel cache ", directory_, " cannot be written (", error.message(),
              "), so every process compiles anew; set TRUETILE_CACHE_DIR to a writable folder"));
  }
}

}  // namespace truetile::runtime
