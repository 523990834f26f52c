"""`flash_attn.bert_padding`, which is indexing in torch there too."""

import torch
from torch import Tensor

from truetile.compat._arguments import require_axes, require_tensor

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The kept rows, their indices, offsets and longest length, and each sequence's used rows."""
    require_tensor("hidden_states", hidden_states)
    require_axes("attention_mask", attention_mask, hidden_states.shape[:2])
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_unpadded(hidden_states, kept, kept.sum(1)), attention_mask.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the mask lists the lengths of the sequences in that row, then zeros."""
    lengths = attention_mask_in_length
    require_tensor("hidden_states", hidden_states)
    require_axes("attention_mask_in_length", lengths, hidden_states.shape[:2])
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


def _unpadded(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(states.flatten(0, 1), indices), indices, offsets, int(lengths.max())
