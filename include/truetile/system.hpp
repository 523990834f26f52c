// What this build and this machine offer.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "truetile/execution.hpp"

namespace truetile {

std::string version();

struct GpuInfo {
  std::string name;
  std::string arch;
  int multiprocessors = 0;
  std::int64_t memory_bytes = 0;
  std::optional<std::string> why_unsupported;
  std::string planned_arch = {};  ///< `arch`, unless TRUETILE_ARCH names an earlier one
  std::string target = {};        ///< as a Plan gives it; empty if the GPU cannot be planned for
  std::vector<std::string> families = {};  ///< of the kernels that may serve, best first
};

struct CompilerInfo {
  std::string version;
  std::string path;
};

/// These three throw Unsupported, with the remedy, when the driver or NVRTC is missing.
std::vector<GpuInfo> gpus();
std::string driver_version();
CompilerInfo compiler();

/// Asked for the path of NVRTC when it is first needed, unless it is in the process already or
/// TRUETILE_NVRTC names it.
void set_compiler_locator(std::function<std::optional<std::string>()> locate);

std::string cache_directory();

/// Identifies the source of the GPU kernels.
std::string source_digest();

/// The name of the CPU back end's kernel, which includes its instruction set.
std::string cpu_kernel();

/// The names of all GPU kernels that the planner can choose for an architecture.
std::vector<std::string> kernel_names(const std::string& arch,
                                      Kernels kernels = Kernels::automatic);

/// Compiles one of them, with no GPU and no cache, and returns the compiler's report.
std::string compile_kernel(const std::string& name, const std::string& arch);

}  // namespace truetile
