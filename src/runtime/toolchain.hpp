// Where kernels come from: the folder that TRUETILE_WARM_DIR names, or else NVRTC and the cache.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/compiler.hpp"

namespace truetile::runtime {

// A warmed folder holds kernels that were compiled ahead of time, all by one compiler from the same
// sources, as DiskCache entries. Where it is used, this stands in for the compiler.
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

struct Toolchain {
  // Throws Unsupported, with the remedy, if there is no source of kernels.
  static const Toolchain& get();

  std::string version;  // of the NVRTC that compiles the kernels, or that did
  std::vector<int> architectures;
  std::string path;  // of the warmed folder, or else of NVRTC
  bool warmed = false;

  // Empty if the warmed folder lacks it, and its compiler is not installed. Throws CompileError.
  std::optional<std::string> image_of(const std::string& name, const Program& program) const;
};

// The labels of a kernel's cache entries. A warmed folder keeps a failure to compile, so that the
// next candidate can serve there as it would elsewhere.
std::string image_label(const std::string& name, const Program& program);
std::string failure_label(const std::string& name);

}  // namespace truetile::runtime
