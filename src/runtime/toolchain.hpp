// Where kernels come from: the folder that TRUETILE_WARM_DIR names, or else NVRTC and the cache.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/compiler.hpp"

namespace truetile::runtime {

class Toolchain {
 public:
  // Throws Unsupported, with the remedy, if there is no source of kernels.
  static const Toolchain& get();

  // Of the NVRTC that compiles the kernels, or that did.
  const std::string& version() const { return version_; }
  const std::vector<int>& architectures() const { return architectures_; }

  // Of the warmed folder, or else of NVRTC.
  const std::string& path() const { return path_; }
  bool warmed() const { return warmed_; }

  // Empty if the warmed folder lacks it, and its compiler is not installed. Throws CompileError.
  std::optional<std::string> image_of(const std::string& name, const Program& program) const;

 private:
  Toolchain();

  std::string version_;
  std::vector<int> architectures_;
  std::string path_;
  bool warmed_ = false;
};

// The labels of a kernel's cache entries. A warmed folder keeps a failure to compile, so that the
// next candidate can serve there as it would elsewhere.
std::string image_label(const std::string& name, const Program& program);
std::string failure_label(const std::string& name);

}  // namespace truetile::runtime
