// From a GPU, its driver, the compiler and TRUETILE_ARCH to the target that plans are made for.
#pragma once

#include <string>

#include "plan/target.hpp"
#include "runtime/gpu.hpp"
#include "truetile/plan.hpp"

namespace truetile::cuda {

// The version of the NVRTC at `path`. Throws Unsupported, with the remedy, if it is too old.
plan::CompilerVersion require_compiler(const std::string& version, const std::string& path);

// Likewise if the GPU or the compiler is too old, or the driver is for the compiler.
plan::Target target_of(const runtime::Gpu& gpu);

// What `wanted` leaves out comes from the GPU, without which it must name an architecture.
plan::Target imagined_target(const TargetOverride& wanted, const runtime::Gpu* gpu);

}  // namespace truetile::cuda
