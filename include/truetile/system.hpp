// What this build and this machine offer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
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
  std::string target = {};  ///< as a Plan gives it; empty if the GPU cannot be planned for
  std::vector<std::string> families = {};  ///< of the kernels that may serve, best first

  /// Where the sm100 family can run: each of its jobs, and whether it does that one by default.
  std::map<std::string, bool> approvals = {};
};

struct CompilerInfo {
  std::string version;
  std::string path;     ///< of NVRTC, or of the warmed folder
  bool warmed = false;  ///< the kernels come from TRUETILE_WARM_DIR, and this compiler made them
};

/// These three throw Unsupported, with the remedy, when the driver or NVRTC is missing.
/// So does compiler() when NVRTC is too old.
std::vector<GpuInfo> gpus();
std::string driver_version();
CompilerInfo compiler();

struct ArchInfo {
  std::string target;
  std::vector<std::string> families;  ///< of the kernels that may serve, best first
  int kernels = 0;
  std::vector<std::string> exclusions = {};  ///< the kernels that may not, each with its reason
};

/// What an architecture such as "sm_103" gets from a version of NVRTC. It needs neither.
ArchInfo arch_info(const std::string& arch, const std::optional<std::string>& compiler = {},
                   const Settings& settings = Settings::from_environment());

/// Asked for the path of NVRTC when it is first needed, unless it is in the process already or
/// TRUETILE_NVRTC names it.
void set_compiler_locator(std::function<std::optional<std::string>()> locate);

std::string cache_directory();

struct CacheContents {
  std::string folder;
  std::optional<std::string> warmed_by = {};  ///< the version of NVRTC, if `warm` made the folder
  int kernels = 0;
  int verdicts = 0;
  int files = 0;  ///< all that truetile wrote
  std::int64_t bytes = 0;
  int other_files = 0;
};

/// Of the cache, unless another folder is named.
CacheContents cache_contents(const std::optional<std::string>& folder = {});

/// Deletes the files that truetile wrote there, and no others. Returns what the folder held.
CacheContents clear_cache(const std::optional<std::string>& folder = {});

struct WarmOptions {
  std::vector<std::string> archs;
  std::optional<std::string> folder = {};    ///< for TRUETILE_WARM_DIR; the cache if there is none
  std::vector<std::string> operations = {};  ///< from warm_operations(); all if empty
  std::vector<std::string> match = {};  ///< if any, a main kernel's name must contain one of them
  Kernels kernels = Kernels::automatic;
  bool ptx = false;  ///< for a later GPU on which TRUETILE_ARCH is set
  int jobs = 0;      ///< threads; if 0, one for each core allowed
};

struct WarmReport {
  std::string folder;
  std::string compiler;
  int compiled = 0;
  int already_there = 0;
  std::vector<std::string> failures;  ///< each kernel that does not compile, with the log
};

/// Called on the caller's thread, now and then. It may throw to stop the work.
using WarmProgress = std::function<void(std::size_t done, std::size_t total)>;

std::vector<std::string> warm_operations();

/// Compiles kernels ahead of time, with no GPU. A folder keeps the kernels that it has already.
WarmReport warm(const WarmOptions& options, const WarmProgress& progress = {});

/// Identifies the source of the GPU kernels.
std::string source_digest();

/// The name of the CPU back end's kernel, which includes its instruction set.
std::string cpu_kernel();

/// The names of all GPU kernels that the planner can choose for an architecture.
std::vector<std::string> kernel_names(const std::string& arch,
                                      Kernels kernels = Kernels::automatic);

/// The same for one of `gpus()`, with this process's compiler and TRUETILE_ARCH.
std::vector<std::string> gpu_kernel_names(int gpu, Kernels kernels = Kernels::automatic);

/// The families that serve one of `gpus()` under these settings, best first.
std::vector<std::string> gpu_families(int gpu, const Settings& settings);

/// Sets one of GpuInfo::approvals, as `truetile verify` does. The cache keeps it for this GPU
/// model, driver, compiler and build.
void approve(int gpu, const std::string& job, bool approved);

/// Compiles a kernel, with no GPU, and returns the compiler's report. The cache keeps the report.
std::string compile_kernel(const std::string& name, const std::string& arch);

}  // namespace truetile
