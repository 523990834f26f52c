"""What the stand-ins for other libraries' MLA decodes share."""

from typing import Any

import torch

import truetile as tt
from truetile.compat._arguments import REFUSALS, Names, renamed


def decode(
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
