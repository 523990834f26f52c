// The small, awkward problems on which the merge kernels prove themselves.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/stream.hpp"
#include "truetile/merge.hpp"

namespace truetile::cuda {

// Calls `work` with the address of `memory` as a back end sees it, and brings back what changed.
using Placement =
    std::function<void(std::vector<char>& memory, const std::function<void(char*)>& work)>;

Placement on_gpu(runtime::Stream& stream);

using MergeBackend = std::function<void(std::span<const AttentionPart>, const AttentionPart&)>;
using MergeBackwardBackend = std::function<void(const MergeBackward&)>;

// Each says how the back end's results differ from those of the CPU; empty if they do not.
std::string try_merge(const Placement& place, const MergeBackend& backend);
std::string try_merge_backward(const Placement& place, const MergeBackwardBackend& backend);

}  // namespace truetile::cuda
