// What a process leaves in place of a cache entry while it does something that may kill it.
#pragma once

#include <filesystem>
#include <string>

namespace truetile::runtime {

// A lock on a file, which the system drops when the process ends, however it ends.
class FileLock {
 public:
  explicit FileLock(const std::filesystem::path& path);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

  bool held() const { return held_; }

 private:
  int descriptor_;
  bool held_;
};

// Differs each time. Its writer keeps the file that holds it locked.
std::string new_marker();

bool is_marker(const std::string& value);

// Whether the writer of `marker`, which was read from `path`, has let go of it. That is its death,
// unless the file has been replaced since.
bool is_abandoned(const std::string& marker, const std::filesystem::path& path);

}  // namespace truetile::runtime
