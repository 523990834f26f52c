// The way from a kernel's description to a kernel that may serve: compile, load, self-check.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "cuda/target.hpp"
#include "plan/candidate.hpp"
#include "runtime/compiler.hpp"
#include "runtime/kernel.hpp"

namespace truetile::cuda {

runtime::Program program_of(const plan::KernelSpec& spec, const plan::Target& target);

// Runs a kernel on a small problem and says what was wrong with the result; empty if nothing.
using SelfCheck = std::function<std::string(const runtime::Kernel&, runtime::Stream&)>;

struct Admission {
  std::optional<runtime::Kernel> kernel;
  std::string failure;  // why there is none
};

// Warns if the kernel is refused. Throws for trouble that is not the kernel's, such as a full GPU,
// a fault in earlier work, or a warmed folder that lacks the kernel.
Admission admit(const runtime::Gpu& gpu, const plan::KernelSpec& spec, const SelfCheck& self_check);

}  // namespace truetile::cuda
