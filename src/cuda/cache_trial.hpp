// The small, awkward problems on which the kernels that write a cache prove themselves.
#pragma once

#include <functional>
#include <string>

#include "cuda/placement.hpp"
#include "ops/kvcache/problem.hpp"

namespace truetile::cuda {

using CacheStepBackend = std::function<void(const KvCacheProblem&, KvCacheProblem::Scratch)>;

// Each says how the back end's results differ from those of the CPU; empty if no bit does.
std::string try_append(const Placement& place,
                       const std::function<void(const AppendProblem&)>& backend);
std::string try_cache_step(const Placement& place, const CacheStepBackend& backend);

}  // namespace truetile::cuda
