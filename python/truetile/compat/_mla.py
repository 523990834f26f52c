"""What the stand-ins for other libraries' MLA decodes share."""

import re
from typing import Any

import torch

import truetile as tt


def require_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise tt.InvalidArgument(
            f"{name} has type {type(tensor).__name__}; a torch.Tensor is accepted"
        )


def require_axes(name: str, tensor: torch.Tensor, axes: tuple[str | int, ...]) -> None:
    """The last of `axes` is a size, and the others are names."""
    require_tensor(name, tensor)
    if tensor.ndim != len(axes) or tensor.shape[-1] != axes[-1]:
        raise tt.InvalidArgument(
            f"{name} has shape {tuple(tensor.shape)}; ({', '.join(map(str, axes))}) is accepted"
        )


def decode(
    names: dict[str, str],
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    *requests: torch.Tensor,
    **options: Any,
) -> Any:
    """Call `tt.mla_decode`. `names` maps the names in its errors to those that the caller used."""
    try:
        # These interfaces have no place for the scale of an FP8 cache.
        if kv_cache.dtype != q_nope.dtype:
            raise tt.InvalidArgument(
                f"kv_cache has dtype {kv_cache.dtype}; it must be {q_nope.dtype}, like q_nope"
            )
        return tt.mla_decode(q_nope, q_pe, kv_cache, *requests, **options)
    except (tt.InvalidArgument, tt.Unsupported) as error:
        message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
        raise type(error)(message) from None
