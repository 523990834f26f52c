"""torch's `flex_attention`, for block masks, with its signature and conventions.

It needs no `torch.compile`. A `score_mod` raises `tt.Unsupported`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

import truetile as tt
from truetile.compat._arguments import REFUSALS, flag, renamed, require_axes, require_no_fp8
from truetile.compat._block_lists import mask_of

__all__ = ["create_block_mask", "flex_attention"]

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "block_mask"}


def create_block_mask(
    mask_mod: Callable[..., Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> tt.Mask:
    """`tt.Mask.from_function`. The function is evaluated now, and the block size is truetile's."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return tt.Mask.from_function(mask_mod, B, H, Q_LEN, KV_LEN, device=device)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: object = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: Any = None,
) -> Any:
    """The tensors are (batch, heads, length, dim). `block_mask` is torch's BlockMask or a tt.Mask.

    `kernel_options` tune kernels that are not ours.
    """
    if score_mod is not None and score_mod is not flex._identity:
        raise tt.Unsupported(
            "score_mod is given, and truetile compiles no functions; only None is accepted. "
            "truetile.attention changes scores by bias, relative_bias, softcap and alibi_slopes"
        )
    wants_lse = flag("return_lse", return_lse)
    if return_aux is not None and (wants_lse or return_aux.max_scores):
        raise tt.Unsupported(
            f"return_aux is {return_aux} and return_lse is {return_lse}; "
            "the LSE alone is accepted, by one of the two"
        )
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_axes(name, tensor, ("batch", "heads", "length", "dim"))
    require_no_fp8("query", query)
    if key.shape[1] != query.shape[1] and not flag("enable_gqa", enable_gqa):
        raise tt.InvalidArgument(
            f"key has {key.shape[1]} heads and query has {query.shape[1]}; "
            "that is accepted with enable_gqa=True"
        )
    if key.shape[0] == value.shape[0] == 1:
        key, value = key.expand(len(query), -1, -1, -1), value.expand(len(query), -1, -1, -1)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    try:
        mask = _mask_of(block_mask, q, k.shape[1])
        out, lse = tt.attention(q, k, v, mask=mask, scale=scale, return_lse=True)
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    out = out.transpose(1, 2)
    if return_aux is not None:
        return out, flex.AuxOutput(lse=lse if return_aux.lse else None)
    return (out, lse) if wants_lse else out


def _mask_of(blocks: Any, q: Tensor, keys: int) -> tt.Mask | None:
    if blocks is None or isinstance(blocks, tt.Mask):
        return blocks
    if not isinstance(blocks, flex.BlockMask):
        raise tt.InvalidArgument(
            f"block_mask has type {type(blocks).__name__}; a BlockMask or a Mask is accepted"
        )
    lengths = (q.shape[1], keys)
    if tuple(getattr(blocks, "seq_lengths", lengths)) != lengths:  # which torch 2.5 lacks
        raise tt.InvalidArgument(
            f"block_mask is for lengths {tuple(blocks.seq_lengths)}; {lengths} is accepted"
        )
    partial = blocks.kv_num_blocks, blocks.kv_indices
    full = blocks.full_kv_num_blocks, blocks.full_kv_indices
    mask_mod = None if blocks.mask_mod is flex.noop_mask else blocks.mask_mod
    return mask_of("block_mask", partial, full, blocks.BLOCK_SIZE, mask_mod, q, keys)
