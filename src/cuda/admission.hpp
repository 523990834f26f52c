// The way from a kernel's description to a kernel that may serve: compile, load, self-check.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "core/types.hpp"
#include "cuda/target.hpp"
#include "plan/candidate.hpp"
#include "runtime/compiler.hpp"
#include "runtime/kernel.hpp"

namespace truetile::cuda {

runtime::Program program_of(const plan::KernelSpec& spec, const plan::Target& target);

// Runs a kernel on a small problem and says what was wrong with the result; empty if nothing.
using SelfCheck = std::function<std::string(const runtime::Kernel&, runtime::Stream&)>;

// A self-check's sums come in short parts, so that small problems have several.
inline kernels::u32 part_steps(const runtime::Stream& stream) {
  return stream.is_self_check() ? 16 : kernels::kPartSteps;
}

struct Admission {
  std::optional<runtime::Kernel> kernel;
  std::string failure;  // why there is none
};

// Warns if the kernel is refused. Throws for trouble that is not the kernel's, such as a full GPU,
// a fault in earlier work, or a warmed folder that lacks the kernel. It also throws if the kernel
// hangs or faults, since this process has then lost the GPU. Later ones refuse that kernel.
//
// A kernel that runs `beside` another is checked beside it, and has a verdict for each.
Admission admit(runtime::Stream& caller, const plan::KernelSpec& spec, const SelfCheck& self_check,
                const runtime::Kernel* beside = nullptr);

}  // namespace truetile::cuda
