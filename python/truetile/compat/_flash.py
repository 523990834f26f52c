"""The arguments that the versions of FlashAttention have in common."""

from typing import Any

from torch import Tensor

import truetile as tt
from truetile.compat._arguments import Names, flag, is_integer, renamed, require_axes

WindowSize = tuple[int, int]

NAMES = {"scale": "softmax_scale", "window": "window_size"}
MAX_DIM = 256


def is_negative(bound: Any) -> bool:
    return bound is not None and is_integer(bound) and bool(bound < 0)


def window_of(window_size: Any) -> Any:
    """Make every negative bound unbounded. What is no pair is left for the operation to refuse."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        return window_size
    left, right = window_size
    return (None if is_negative(left) else left, None if is_negative(right) else right)


def length_hint(name: str, length: Any) -> Any:
    """A tensor, which Transformers passes, is not read: that would wait for the GPU."""
    if length is None or (is_integer(length) and length >= 0):
        return length
    if isinstance(length, Tensor) and length.numel() == 1 and not length.is_floating_point():
        return None
    raise tt.InvalidArgument(
        f"{name} is {length!r}; an integer from 0 up, a tensor of one, or None is accepted"
    )


def splits_of(num_splits: int) -> int | None:
    if not is_integer(num_splits):
        raise tt.InvalidArgument(
            f"num_splits is {num_splits!r}; an integer is accepted, and 0 lets the GPU decide"
        )
    return num_splits if num_splits > 0 else None


def check_hints(num_splits: int, pack_gqa: bool | None, sm_margin: int = 0) -> int | None:
    """Returns truetile's `num_splits`. The other two tune kernels that are not ours."""
    if pack_gqa is not None:
        flag("pack_gqa", pack_gqa)
    if not is_integer(sm_margin) or sm_margin < 0:
        raise tt.InvalidArgument(f"sm_margin is {sm_margin!r}; an integer from 0 up is accepted")
    return splits_of(num_splits)


def unpacked(name: str, packed: Tensor, *rows: str) -> Any:
    """Views of the tensors that `name` spells. Their gradients are joined by a single copy."""
    shape: Any = packed.shape if isinstance(packed, Tensor) else ()
    if len(shape) != len(rows) + 3 or shape[-3] != len(name):  # sooner seen than by require_axes
        require_axes(name, packed, (*rows, len(name), "heads", "head_dim"))
    return packed.unbind(-3)


def hopper_error(error: tt.Error, names: Names, q: object, v: object) -> tt.Error:
    """`renamed`, for versions 3 and 4: some tensors that truetile refuses are valid there."""
    if isinstance(q, Tensor) and q.is_floating_point() and q.element_size() == 1:
        return tt.Unsupported(
            f"q has dtype {q.dtype}, and truetile lacks FP8 queries; "
            "float16 and bfloat16 are accepted"
        )
    if isinstance(v, Tensor) and v.ndim > 2 and v.shape[-1] > MAX_DIM:
        return tt.Unsupported(
            f"the values have dim {v.shape[-1]}; up to {MAX_DIM} is accepted. "
            "truetile.mla_decode serves MLA's 512"
        )
    return renamed(error, names)
