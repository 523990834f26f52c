// The tensors have a batch axis, and are not empty.
#pragma once

#include <functional>

#include "dispatch/self_check.hpp"
#include "truetile/merge.hpp"

namespace truetile::cpu {

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged);

void merge_attention_backward(const MergeBackward& tensors);

}  // namespace truetile::cpu

namespace truetile::gpu {

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged,
                     Launches& launches);
void merge_attention_backward(const MergeBackward& tensors, Launches& launches);

void list_merge(KernelList& list);
void list_merge_backward(KernelList& list);

using MergeBackend = std::function<void(std::span<const AttentionPart>, const AttentionPart&)>;
using MergeBackwardBackend = std::function<void(const MergeBackward&)>;

// Each says how a back end's results differ from those of the CPU; empty if they do not.
std::string check_merge(const Placement& place, const MergeBackend& backend);
std::string check_merge_backward(const Placement& place, const MergeBackwardBackend& backend);

}  // namespace truetile::gpu
