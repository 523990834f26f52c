// The tensors have a batch axis, and are not empty.
#pragma once

#include "truetile/merge.hpp"

namespace truetile::cuda {

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged,
                     const Execution& execution);

void merge_attention_backward(const MergeBackward& tensors, const Execution& execution);

}  // namespace truetile::cuda
