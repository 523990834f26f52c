"""The LSE as FlashAttention-2 reports it."""

import math
from typing import Any

import torch
from torch import Tensor


def mark_blind(lse: Tensor) -> Tensor:
    """A query that sees no key has +inf."""
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def shifting_slopes(slopes: Tensor | None, causal: bool, window: Any, max_keys: Any) -> Any:
    """The slopes by which a query's position shifts its LSE, or None.

    Its causal kernel adds slope * key in place of -slope * (position - key). That kernel serves
    when the mask ends at the diagonal and no left bound is below `max_keys`, which may be a tensor.
    """
    left, right = window
    if slopes is None or not (causal or right == 0):
        return None
    if left is None:
        return slopes.float()
    return None if max_keys is None else slopes.float() * (left >= max_keys)


def shift_dense(lse: Tensor, slopes: Tensor, keys: Any) -> Tensor:
    """`keys` is a number, or (batch,)."""
    from_end = torch.arange(-lse.shape[-1], 0, device=lse.device)
    positions = from_end + (keys[:, None, None] if isinstance(keys, Tensor) else keys)
    return lse + slopes[..., None] * positions


def shift_packed(lse: Tensor, slopes: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Tensor:
    ends = cu_seqlens_q[1:].contiguous()
    if ends.shape[0] == 0:
        return lse
    rows = torch.arange(lse.shape[-1], device=lse.device, dtype=ends.dtype)
    owners = torch.searchsorted(ends, rows, right=True).clamp(max=ends.shape[0] - 1)
    positions = rows + (cu_seqlens_k.diff() - ends)[owners]
    return lse + (slopes[:, None] if slopes.ndim == 1 else slopes[owners].T) * positions
