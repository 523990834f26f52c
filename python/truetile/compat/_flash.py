"""The arguments that the versions of FlashAttention have in common."""

import math
from typing import Any

from torch import Tensor

import truetile as tt
from truetile._values import to_bounds, to_scalar
from truetile.compat._arguments import count, flag, integer, require_axes

WindowSize = tuple[int, int] | Tensor

NAMES = {"scale": "softmax_scale", "window": "window_size"}
MAX_DIM = 512
MAX_DIM_WITH_DROPOUT = 256  # on a GPU


def is_negative(bound: Any) -> bool:
    number = None if bound is None else integer("window_size", bound)
    return True if number is not None and number < 0 else False  # noqa: SIM210  (as in to_flag)


def window_of(window_size: Any) -> Any:
    """Make every negative bound unbounded. What is no pair is left for the operation to refuse."""
    if type(window_size) is tuple and len(window_size) == 2:
        left, right = window_size
        if type(left) is int and type(right) is int:  # the usual case, which is kept quick
            return (None if left < 0 else left, None if right < 0 else right)
    bounds = to_bounds("window_size", window_size)
    if not isinstance(bounds, tuple) or len(bounds) != 2:
        return window_size
    left, right = bounds
    return (None if is_negative(left) else left, None if is_negative(right) else right)


def softcap_of(softcap: Any, negative_is_off: bool = True) -> Any:
    """Versions 2 and 3 cap only above 0. Version 4 takes c * tanh(s / c), which is even in c."""
    cap = softcap if type(softcap) is float else to_scalar("softcap", softcap)
    if isinstance(cap, (float, int)) and cap < 0:
        return None if negative_is_off else -cap
    return cap


def length_hint(name: str, length: Any) -> Any:
    """A tensor, which Transformers passes, is not read: that would wait for the GPU."""
    if length is None or (type(length) is int and length >= 0):
        return length
    if isinstance(length, Tensor) and length.numel() == 1 and not length.is_floating_point():
        return None
    return count(name, length)


def splits_of(num_splits: int) -> int | None:
    splits = integer("num_splits", num_splits)
    if splits is None:
        raise tt.InvalidArgument(
            f"num_splits is {num_splits!r}; an integer is accepted, and 0 lets the GPU decide"
        )
    return splits if splits > 0 else None


def check_hints(num_splits: int, pack_gqa: bool | None) -> int | None:
    """Returns truetile's `num_splits`. `pack_gqa` tunes kernels that are not ours."""
    if pack_gqa is not None:
        flag("pack_gqa", pack_gqa)
    return splits_of(num_splits)


def unpacked(name: str, packed: Tensor, *rows: str) -> Any:
    """Views of the tensors that `name` spells. Their gradients are joined by a single copy."""
    shape: Any = packed.shape if isinstance(packed, Tensor) else ()
    if len(shape) != len(rows) + 3 or shape[-3] != len(name):  # sooner seen than by require_axes
        require_axes(name, packed, (*rows, len(name), "heads", "head_dim"))
    return packed.unbind(-3)


def combined(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None, out_dtype: Any
) -> tuple[Tensor, Tensor]:
    """`flash_attn_combine`, whose LSEs have their heads last."""
    tokens = ("total",) if getattr(out_partial, "ndim", 0) == 4 else ("batch", "length")
    require_axes("out_partial", out_partial, ("splits", *tokens, "heads", "head_dim"))
    require_axes("lse_partial", lse_partial, out_partial.shape[:-1])
    if out is not None:
        require_axes("out", out, out_partial.shape[1:])
    lses = lse_partial.nan_to_num(nan=math.nan, posinf=-math.inf, neginf=-math.inf)
    merged, lse = tt.merge_attention(out_partial.unbind(), lses.mT.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT
