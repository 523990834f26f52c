#include "runtime/disk_cache.hpp"

#include <cerrno>
#include <fstream>
#include <random>

#include "base/text.hpp"
#include "runtime/digest.hpp"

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

// An entry is this header, the value, and the digest of both.
std::string header_of(const std::string& key) {
  return text("truetile cache entry 1\n", key.size(), "\n", key, "\n");
}

std::error_code publish(const fs::path& path, const std::string& contents) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return error;

  // Process ids repeat across the containers that may share the folder.
  std::random_device random;
  const fs::path draft = text(path.string(), ".", random(), random(), ".draft");
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  if (file) {
    fs::rename(draft, path, error);
  } else {
    error.assign(errno != 0 ? errno : EIO, std::generic_category());
  }
  std::error_code already_gone;
  fs::remove(draft, already_gone);
  return error;
}

}  // namespace

std::optional<std::string> read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  return text(file.rdbuf());
}

DiskCache& DiskCache::shared() {
  static DiskCache cache(default_directory());
  return cache;
}

fs::path DiskCache::path_of(const std::string& label, const std::string& key) const {
  return directory_ / text(digest(key), "-", label);
}

std::optional<std::string> DiskCache::load(const std::string& label, const std::string& key) const {
  if (directory_.empty()) return std::nullopt;
  const std::string entry = read_file(path_of(label, key)).value_or("");
  const std::string header = header_of(key);
  const std::size_t digest_size = digest("").size();
  if (entry.size() < header.size() + digest_size || !entry.starts_with(header)) return std::nullopt;
  const std::string_view body(entry.data(), entry.size() - digest_size);
  if (!entry.ends_with(digest(body))) return std::nullopt;
  return std::string(body.substr(header.size()));
}

void DiskCache::store(const std::string& label, const std::string& key, const std::string& value) {
  const std::string body = header_of(key) + value;
  const std::error_code error = directory_.empty()
                                    ? std::make_error_code(std::errc::no_such_file_or_directory)
                                    : publish(path_of(label, key), body + digest(body));
  if (error && !warned_.test_and_set()) {
    warn(text("the kernel cache ", directory_, " cannot be written (", error.message(),
              "), so every process compiles anew; set TRUETILE_CACHE_DIR to a writable folder"));
  }
}

}  // namespace truetile::runtime
