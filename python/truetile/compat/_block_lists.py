"""Masks from the lists of blocks that FlexAttention and FlashAttention-4 take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._mask import bits_of, indexed, packed
from truetile._torch.grid import MaskFunction
from truetile.compat._arguments import require_axes

Lists = tuple[Any, Any]  # how many blocks each row of blocks has, and which; or None and None


def mask_of(
    name: str,
    partial: Lists,
    full: Lists,
    block_size: Sequence[int],
    mask_mod: MaskFunction | None,
    q: Tensor,
    keys: int,
) -> tt.Mask:
    """Full blocks are visible, and in partial ones `mask_mod` decides. q is truetile's.

    No mask is kept for a later call: a kernel or a graph may rewrite its sources without a trace.
    """
    batch, queries, heads, _ = q.shape
    _require_lists(name, *partial, q, block_size[0])
    if full[0] is not None or full[1] is not None:
        _require_lists(name, *full, q, block_size[0])
    columns = -(-keys // block_size[1])
    block_of_key = torch.arange(keys, device=q.device) // block_size[1]
    block_of_query = torch.arange(queries, device=q.device) // block_size[0]

    def bits_in(lists: Lists) -> Any:
        return packed(_listed(*lists, columns)[..., block_of_key])[:, :, block_of_query]

    bits = bits_in(partial)
    if mask_mod is not None:
        bits = bits & bits_of(mask_mod, (batch, heads, queries, keys), q.device)
    if full[0] is not None:
        bits = bits | bits_in(full)
    return indexed(bits.contiguous(), keys)


def _require_lists(name: str, counts: Any, indices: Any, q: Tensor, rows: int) -> None:
    require_axes(name, indices, ("batch", "heads", "query_blocks", "key_blocks"))
    require_axes(name, counts, tuple(indices.shape[:3]))
    wanted = (q.shape[0], q.shape[2], -(-q.shape[1] // rows))
    fits = counts.shape[0] in (1, wanted[0]) and counts.shape[1] in (1, wanted[1])
    if not fits or counts.shape[2] != wanted[2] or indices.is_floating_point():
        raise tt.InvalidArgument(
            f"{name} has {indices.dtype} lists for {tuple(counts.shape)} rows of blocks; integers "
            f"for (batch or 1, heads or 1, query_blocks) = {wanted} are accepted"
        )
    if counts.device != q.device or indices.device != q.device:
        raise tt.InvalidArgument(f"{name} is on {indices.device}; it must be on {q.device}, like q")


def _listed(counts: Any, indices: Any, columns: int) -> Any:
    """(batch, heads, rows, columns + 1), true at the listed blocks. The last takes the rest."""
    used = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    places = torch.where(used & (indices >= 0) & (indices < columns), indices, columns)
    return used.new_zeros(*counts.shape, columns + 1).scatter(3, places.long(), True)
