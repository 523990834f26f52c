// The tensors have a batch axis, and are not empty.
#pragma once

#include "truetile/merge.hpp"

namespace truetile::cpu {

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged);

void merge_attention_backward(const MergeBackward& tensors);

}  // namespace truetile::cpu
