#pragma once

#include <optional>
#include <span>

#include "truetile/execution.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

/// Attention over some of the keys. out is (batch, queries, heads, value_dim) and lse is float32
/// (batch, heads, queries), with any strides. If the queries are packed, both lack the batch axis.
struct AttentionPart {
  TensorView out;
  TensorView lse;
};

/// The tensors of a backward call.
struct MergeBackward {
  std::span<const AttentionPart> parts;
  TensorView dout;  ///< the gradients that arrive, shaped and typed like a part
  std::optional<TensorView> dlse = {};
  std::span<const AttentionPart> gradients;  ///< one for each part, overwritten
};

/// Combines one or more parts, all of one shape and dtype, into attention over all their keys. A
/// row of a part whose LSE is -inf is absent, whatever its output holds; a row absent from every
/// part gets output 0 and LSE -inf. On a GPU it only enqueues work.
void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged,
                     const Execution& execution = {});

/// The gradients of a call to merge_attention(). Those of an absent row are 0.
void merge_attention_backward(const MergeBackward& tensors, const Execution& execution = {});

}  // namespace truetile
