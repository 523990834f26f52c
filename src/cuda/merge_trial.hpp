// The small, awkward problems on which the merge kernels prove themselves.
#pragma once

#include <functional>
#include <string>

#include "cuda/placement.hpp"
#include "truetile/merge.hpp"

namespace truetile::cuda {

using MergeBackend = std::function<void(std::span<const AttentionPart>, const AttentionPart&)>;
using MergeBackwardBackend = std::function<void(const MergeBackward&)>;

// Each says how the back end's results differ from those of the CPU; empty if they do not.
std::string try_merge(const Placement& place, const MergeBackend& backend);
std::string try_merge_backward(const Placement& place, const MergeBackwardBackend& backend);

}  // namespace truetile::cuda
