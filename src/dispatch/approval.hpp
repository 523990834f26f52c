// The sm100 family has never run on its own hardware. So by default it does a job only where
// `truetile verify` has found it right and faster, which the disk cache remembers.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "runtime/gpu.hpp"

namespace truetile::dispatch {

enum class Job : std::uint8_t { attention_forward, attention_backward, mla_decode, gemm, other };

// As in the kernels' names.
inline constexpr std::array<std::string_view, 4> kJobNames = {
    "attention_forward", "attention_backward", "mla_decode", "gemm"};

using Approvals = std::array<bool, kJobNames.size()>;

// For this very GPU model, driver, compiler and build. A process reads them once.
Approvals approvals_of(const runtime::Gpu& gpu);

// Here and for later processes. Throws if the cache cannot be written.
void record_approval(const runtime::Gpu& gpu, Job job, bool approved);

}  // namespace truetile::dispatch
