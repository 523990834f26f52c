// A folder of kernels that were compiled ahead of time, all by one compiler from the same sources.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace truetile::runtime {

// What stands in for the compiler where the folder is used. The kernels are DiskCache entries.
struct WarmManifest {
  std::string compiler;  // with the build number
  std::string sources;   // their digest
  std::vector<int> architectures;

  // Empty unless the folder has a whole one.
  static std::optional<WarmManifest> read(const std::filesystem::path& folder);

  // Makes the folder and its manifest if need be. Throws if it was warmed by another compiler or
  // from other sources, since its kernels would then be lost.
  void claim(const std::filesystem::path& folder) const;
};

}  // namespace truetile::runtime
