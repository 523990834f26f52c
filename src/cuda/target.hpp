// From a GPU, its driver, the compiler and TRUETILE_ARCH to the target that plans are made for.
#pragma once

#include "plan/target.hpp"
#include "runtime/gpu.hpp"
#include "truetile/plan.hpp"

namespace truetile::cuda {

// Throws Unsupported, with the remedy, if the GPU is too old, or the driver is for the compiler.
plan::Target target_of(const runtime::Gpu& gpu);

// What `wanted` leaves out comes from the GPU, without which it must name an architecture.
plan::Target imagined_target(const TargetOverride& wanted, const runtime::Gpu* gpu);

}  // namespace truetile::cuda
