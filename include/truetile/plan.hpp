#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace truetile {

/// A machine to plan for in place of this one. Naming an architecture needs no GPU.
struct TargetOverride {
  std::optional<std::string> arch = {};      ///< such as "sm_90"
  std::optional<std::string> compiler = {};  ///< an NVRTC version, such as "12.9"
};

struct KernelChoice {
  std::string kernel;
  std::string reason;
};

/// What would serve a call, and why.
struct Plan {
  std::string problem;
  std::string target;
  std::optional<std::string> kernel;  ///< empty if nothing can serve the call
  std::string reason;
  bool two_cta = false;
  std::vector<KernelChoice> passed_over;
  std::vector<KernelChoice> helpers;  ///< the other kernels that the call launches, copies too
  std::int64_t scratch_bytes = 0;
};

std::string to_string(const Plan& plan);

/// The least work that a call needs.
struct Cost {
  std::int64_t flops = 0;
  std::int64_t bytes = 0;
};

}  // namespace truetile
