"""Checks and errors in the words of the interface that a stand-in offers.

torch.compile traces all of this, so the ordinary path calls nothing in the extension.
"""

import re
from typing import Any

import torch

import truetile as tt
from truetile._torch.library import require_storage
from truetile._values import to_flag, to_scalar

Names = dict[str, str]  # from truetile's words to the caller's
REFUSALS = (tt.InvalidArgument, tt.Unsupported)


def renamed(error: tt.Error, names: Names) -> tt.Error:
    """For `except REFUSALS as error: raise renamed(error, names) from None`."""
    return type(error)(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)))


def require_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise tt.InvalidArgument(
            f"{name} has type {type(tensor).__name__}; a torch.Tensor is accepted"
        )


def require_no_fp8(name: str, query: object) -> None:
    """For an interface that has no scales, without which codes mean nothing."""
    if getattr(query, "dtype", None) == torch.float8_e4m3fn:
        raise tt.Unsupported(
            f"{name} is float8_e4m3fn, but this function takes no scales; 16 bits are accepted. "
            "truetile's own functions and flash_attn_interface take FP8"
        )


def require_axes(name: str, tensor: torch.Tensor, axes: tuple[str | int, ...]) -> None:
    """Each of `axes` is a size, or the name of an axis of any size."""
    require_tensor(name, tensor)
    shape = tensor.shape
    fits = len(shape) == len(axes)
    if fits:
        for size, axis in zip(shape, axes, strict=True):
            fits = fits and (isinstance(axis, str) or size == axis)
    if not fits:
        accepted = ", ".join(map(str, axes)) + ("," if len(axes) == 1 else "")
        raise tt.InvalidArgument(f"{name} has shape {tuple(shape)}; ({accepted}) is accepted")


def require_indices(name: str, indices: torch.Tensor, size: str | int, q: torch.Tensor) -> None:
    """For a vector that a stand-in computes with before any operation has checked it."""
    require_axes(name, indices, (size,))
    require_storage(name, indices)
    if indices.dtype not in (torch.int32, torch.int64):
        raise tt.InvalidArgument(f"{name} has dtype {indices.dtype}; int32 and int64 are accepted")
    if indices.device != q.device:
        raise tt.InvalidArgument(f"{name} is on {indices.device}; it must be on {q.device}, like q")


def require_absent(**options: object) -> None:
    """Refuse the options that would change a result and that truetile lacks."""
    for name in options:
        if options[name] is not None:
            raise tt.Unsupported(f"{name} is given, which truetile lacks; only None is accepted")


def integer(name: str, value: Any) -> Any:
    """The integer that the value is or holds, or else None."""
    if type(value) is int:
        return value
    number = to_scalar(name, value)
    is_integer = isinstance(number, (int, torch.SymInt)) and not isinstance(number, bool)
    return number if is_integer else None


def count(name: str, value: Any, least: int = 0) -> Any:
    number = integer(name, value)
    if number is None or number < least:
        raise tt.InvalidArgument(f"{name} is {value!r}; an integer from {least} up is accepted")
    return number


def flag(name: str, value: object) -> Any:
    """The value as a bool, typed so that it fits either overload of a `return_lse`.

    None is False, as it is to the extensions that these modules replace.
    """
    if value is True or value is False:
        return value
    return value is not None and to_flag(name, value)


def mla_decode(
    names: Names,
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
    except REFUSALS as error:
        raise renamed(error, names) from None
