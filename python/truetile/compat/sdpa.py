"""torch's `scaled_dot_product_attention`, with its signature and conventions.

Importing this module also lets `torch.nn.attention.activate_flash_attention_impl("truetile")` send
calls of torch's own function here, from torch 2.11 on.
"""

import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import truetile as tt
from truetile._mask import Mask
from truetile.compat._arguments import REFUSALS, flag, renamed, require_no_fp8, require_tensor
from truetile.compat._flash import MAX_DIM, MAX_DIM_WITH_DROPOUT

__all__ = ["scaled_dot_product_attention"]

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "bias": "attn_mask"}
_DIM_MULTIPLE = 8


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The tensors are (..., heads, length, dim), and their leading axes broadcast.

    `attn_mask` is bool, where True is visible, or floats that are added to the scores. Beyond
    torch, it may be a `tt.Mask`. `is_causal` lets query i see the keys up to i.
    """
    require_no_fp8("query", query)
    leading = _leading_axes(query, key, value, flag("enable_gqa", enable_gqa))
    if leading and leading[-1] == 0:  # attention takes an empty batch, but needs a head
        q, k, v, mask = map(_with_one_head, (query, key, value, attn_mask))
        return scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale).squeeze(-3)
    queries, keys = query.shape[-2], key.shape[-2]
    options: dict[str, Any] = {}
    at_start = flag("is_causal", is_causal)
    if isinstance(attn_mask, getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ())):
        options["causal"] = attn_mask.variant.name == "LOWER_RIGHT"  # type: ignore[union-attr]
        at_start, attn_mask = at_start or not options["causal"], None
    if isinstance(attn_mask, Tensor):
        attn_mask = _scores_like(attn_mask, (*leading, queries, keys))
    if at_start and queries >= keys:
        options["window"] = (None, queries - keys)
    elif at_start:  # no query sees the later keys
        if isinstance(attn_mask, Mask):
            raise tt.Unsupported(
                f"attn_mask is a Mask, and is_causal is set for {queries} queries on {keys} keys; "
                "a Mask that holds the causal rule itself is accepted"
            )
        key, value, options["causal"] = key[..., :queries, :], value[..., :queries, :], True
        attn_mask = None if attn_mask is None else attn_mask[..., :queries]
    is_bias = isinstance(attn_mask, Tensor) and attn_mask.dtype != torch.bool
    options["bias" if is_bias else "mask"] = attn_mask

    heads = leading[-1] if leading else 1
    kv_heads = math.lcm(_heads(key), _heads(value))
    q = _as_rows(query, leading[:-1], heads)
    k, v = _as_rows(key, leading[:-1], kv_heads), _as_rows(value, leading[:-1], kv_heads)
    if scale is None and q.shape[3] != query.shape[-1]:
        scale = query.shape[-1] ** -0.5
    try:
        out: Tensor = tt.attention(q, k, v, scale=scale, dropout_p=dropout_p, **options)
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    if out.shape[3] != value.shape[-1]:
        out = out[..., : value.shape[-1]]
    return out.transpose(1, 2).reshape(*leading, queries, value.shape[-1])


def _with_one_head(tensor: Any) -> Any:
    return tensor.unsqueeze(-3) if isinstance(tensor, Tensor) and tensor.ndim > 2 else tensor


def _heads(tensor: Tensor) -> int:
    return int(tensor.shape[-3]) if tensor.ndim > 2 else 1


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """Those of the result, of which the last counts the heads."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, tensor)
        if tensor.is_nested:
            raise tt.Unsupported(
                f"{name} is a nested tensor; truetile.varlen_attention takes those"
            )
        if tensor.ndim < 2:
            raise tt.InvalidArgument(
                f"{name} has shape {tuple(tensor.shape)}; (..., length, dim) is accepted"
            )
    leading = tuple(query.shape[:-2])
    for name, tensor, axis, like in (("key", key, -1, query), ("value", value, -2, key)):
        own = tuple(tensor.shape[:-2])
        if enable_gqa and own and own[-1] > 0 and _heads(query) % own[-1] == 0:
            own = (*own[:-1], 1)
        both = _broadcast(leading, own)
        if both is None or tensor.shape[axis] != like.shape[axis]:
            raise tt.InvalidArgument(
                f"{name} has shape {tuple(tensor.shape)}, beside {tuple(like.shape)}; one with the "
                f"same {'dim' if axis == -1 else 'length'} is accepted, whose leading axes "
                "broadcast with query's, or with enable_gqa whose heads divide query's"
            )
        leading = both
    return leading


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    rank = max(len(first), len(second))
    first, second = ((1,) * (rank - len(each)) + each for each in (first, second))
    if any(a != b and a != 1 and b != 1 for a, b in zip(first, second, strict=True)):
        return None
    return tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))


def _with_one_batch_axis(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    last = tensor.shape[-3:]
    return tensor.expand(*batch, *last).reshape(math.prod(batch), *last)


def _scores_like(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    if _broadcast(tuple(mask.shape), scores) != scores:
        raise tt.InvalidArgument(
            f"attn_mask has shape {tuple(mask.shape)}; one that broadcasts to {scores} is accepted"
        )
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(mask.shape[-3:] or (1,))
    return _with_one_batch_axis(mask, scores[:-3])


def _as_rows(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """(batch, length, heads, dim), with a dim that the kernels take."""
    if tensor.ndim == 2:
        tensor = tensor[None]
    if tensor.shape[-3] != heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    if missing := -tensor.shape[-1] % _DIM_MULTIPLE:
        tensor = pad(tensor, (0, missing))
    if tensor.ndim != 4 or tensor.shape[:1] != batch:
        tensor = _with_one_batch_axis(tensor, batch)
    return tensor.transpose(1, 2)


class _Activation:
    """Takes over torch's op as a whole. Its flash kernel alone never sees a mask, and on Hopper
    stands behind cuDNN."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            self._library.impl("scaled_dot_product_attention", _serve_or_hand_back, key)

    def remove(self) -> None:
        self._library._destroy()


def _serve_or_hand_back(query: Tensor, key: Tensor, value: Tensor, *more: Any, **named: Any) -> Any:
    """The op is every library's, so what no flash kernel takes stays with torch."""
    dtypes = (torch.float16, torch.bfloat16, *(() if query.is_cuda else (torch.float32,)))
    drops = query.is_cuda and bool(more[1] if len(more) > 1 else named.get("dropout_p"))
    widest = MAX_DIM_WITH_DROPOUT if drops else MAX_DIM
    if query.dtype not in dtypes:
        cause = f"query is {query.dtype} on {query.device.type}"
    elif not all(x.ndim > 1 and 0 < x.shape[-1] <= widest for x in (query, value)):
        cause = f"query and value have shapes {tuple(query.shape)} and {tuple(value.shape)}"
        cause += " beside dropout" if drops else ""
    else:
        return scaled_dot_product_attention(query, key, value, *more, **named)
    warnings.warn(
        f"{cause}, which truetile does not take, so torch serves this call of "
        "scaled_dot_product_attention",
        tt.KernelWarning,
        stacklevel=2,
    )
    op = torch.ops.aten.scaled_dot_product_attention.default
    return op.decompose(query, key, value, *more, **named)


def _register() -> None:
    from torch.nn import attention

    if hasattr(attention, "restore_flash_attention_impl"):
        attention.register_flash_attention_impl("truetile", register_fn=_Activation)


_register()
