#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace truetile::runtime {

// A folder of values that are costly to make. Entries hold their whole key and a checksum, and
// appear by atomic rename, so any number of processes can share one without locks. A damaged entry
// is a miss; a folder that cannot be written costs one warning.
class DiskCache {
 public:
  // TRUETILE_CACHE_DIR, else `truetile` in the XDG cache folder. Beside a warmed folder it is
  // optional, and does not warn.
  static DiskCache& shared();

  explicit DiskCache(std::filesystem::path directory, bool warns = true)
      : directory_(std::move(directory)), warns_(warns) {}

  const std::filesystem::path& directory() const { return directory_; }

  // `label` only makes the file's name readable.
  template <class Make>
  std::string get_or_make(const std::string& label, const std::string& key, Make make) {
    if (auto value = load(label, key)) return std::move(*value);
    std::string value = make();
    store(label, key, value);
    return value;
  }

  // The same for a `make` that may kill its process. If it has killed one, the value is `if_fatal`.
  std::string get_or_risk(const std::string& label, const std::string& key,
                          const std::function<std::string()>& make, const std::string& if_fatal);

  std::optional<std::string> load(const std::string& label, const std::string& key) const;
  void store_or_throw(const std::string& label, const std::string& key,
                      const std::string& value) const;

  struct Listing {
    std::vector<std::filesystem::path> own;  // entries and drafts, by both name and first line
    int others = 0;
  };
  Listing list() const;

 private:
  std::filesystem::path path_of(const std::string& label, const std::string& key) const;
  void store(const std::string& label, const std::string& key, const std::string& value);

  std::filesystem::path directory_;
  std::atomic<bool> warns_;
};

// The folder that a user named, or else the shared cache's. Throws if there is neither.
std::filesystem::path folder_or_cache(const std::optional<std::string>& folder);

// 64-bit FNV-1a in hexadecimal. It detects accidents, not attacks.
std::string digest(std::string_view bytes);

std::optional<std::string> read_file(const std::filesystem::path& path);

}  // namespace truetile::runtime
