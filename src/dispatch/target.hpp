// The machine that a plan is for.
#pragma once

#include <algorithm>
#include <compare>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "dispatch/approval.hpp"
#include "runtime/gpu.hpp"
#include "truetile/plan.hpp"

namespace truetile::dispatch {

struct CompilerVersion {
  int major = 0;
  int minor = 0;

  auto operator<=>(const CompilerVersion&) const = default;
};

// Earlier releases lack __builtin_bit_cast, and 12.1 crashes on the kernels.
inline constexpr CompilerVersion kOldestCompiler = {12, 3};

inline constexpr int kOldestArch = 80;
inline constexpr int kNewestArch = 121;

struct Target {
  int arch = 0;                                  // 90 for sm_90
  std::optional<CompilerVersion> compiler = {};  // if unknown, no rule about compilers applies
  int sms = 132;                                 // an H100's, unless the GPU is known
  int ptx_arch = 0;  // if not 0, kernels are PTX for this architecture, which the driver compiles
  std::int64_t l2_bytes = 50 << 20;
  Approvals approvals = {};

  // `Job::other` stands for any.
  bool approves(Job job) const {
    return job == Job::other ? std::ranges::count(approvals, true) > 0
                             : approvals[static_cast<int>(job)];
  }

  // What the kernels see as __CUDA_ARCH__, over 10.
  int code_arch() const { return ptx_arch != 0 ? ptx_arch : arch; }
};

// The architectures from Ampere on that a release of NVRTC knows, for when it is not at hand.
std::vector<int> architectures_of(std::optional<CompilerVersion> compiler);

// A target's `ptx_arch`, given the architectures that its compiler knows, in rising order.
// `stands_in` says that the GPU is really a later one, which cannot load machine code for `arch`.
int choose_ptx_arch(int arch, std::span<const int> known, bool stands_in = false);

// `argument` is what an error calls the name.
int parse_arch(std::string_view name, std::string_view argument = "arch");
CompilerVersion parse_compiler(std::string_view version);

std::string arch_name(int arch);
std::string compiler_name(CompilerVersion version);
std::string describe(const Target& target);

// The version of the NVRTC at `path`. Throws Unsupported, with the remedy, if it is too old.
CompilerVersion require_compiler(const std::string& version, const std::string& path);

// Likewise if the GPU or the compiler is too old, or the driver is for the compiler.
Target target_of(const runtime::Gpu& gpu);

// As it is seen by a call that leaves `sm_margin` SMs to other kernels.
Target without_margin(Target target, int sm_margin);

// What `wanted` leaves out comes from the GPU, without which it must name an architecture.
Target imagined_target(const TargetOverride& wanted, const runtime::Gpu* gpu);

}  // namespace truetile::dispatch
