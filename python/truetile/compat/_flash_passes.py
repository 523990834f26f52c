"""FlashAttention-2's forward and backward without autograd, on which others build their rings."""

import math
from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._dispatch import backend_of
from truetile._ops.attention import attention_backward, attention_forward, seed_for
from truetile.compat._arguments import (
    REFUSALS,
    renamed,
    require_absent,
    require_axes,
    require_no_fp8,
)
from truetile.compat._flash import NAMES, length_hint, softcap_of, window_of
from truetile.compat.flash_attn import _mark_blind, _Packing, _shifted

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

_NAMES = NAMES | {"lse": "softmax_lse", "dropout_seed": "rng_state"}


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return _forward(q, k, v, None, options, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, ...]:
    require_absent(block_table=block_table, leftpad_k=leftpad_k, seqused_k=seqused_k)
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    packing = _Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _forward(q, k, v, packing, options, return_softmax)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= {"out": out, "dout": dout, "deterministic": deterministic}
    _backward((q, k, v), softmax_lse, (dq, dk, dv), None, options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= {"out": out, "dout": dout, "deterministic": deterministic}
    packing = _Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    _backward((q, k, v), softmax_lse, (dq, dk, dv), packing, options, rng_state)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _options(
    dropout_p: float, scale: float, causal: bool, window: Any, softcap: float, slopes: Any
) -> dict[str, Any]:
    band = {"causal": causal, "window": window_of(window)}
    scores = {"scale": scale, "softcap": softcap_of(softcap), "alibi_slopes": slopes}
    return band | scores | {"dropout_p": dropout_p}


def _offsets(packing: _Packing | None) -> dict[str, Any]:
    if packing is None:
        return {}
    hints = {name: length_hint(name, getattr(packing, name)) for name in packing._fields[2:4]}
    return hints | {"cu_seqlens_q": packing.cu_seqlens_q, "cu_seqlens_k": packing.cu_seqlens_k}


def _forward(
    q: Tensor, k: Tensor, v: Tensor, packing: Any, options: dict[str, Any], return_softmax: bool
) -> tuple[Tensor, ...]:
    require_no_fp8("q", q)
    if return_softmax:
        raise tt.Unsupported("return_softmax is True, but the probabilities are never stored")
    try:
        seed = seed_for(backend_of("q", q), q, options["dropout_p"])
        out, lse = attention_forward(q, k, v, dropout_seed=seed, **options, **_offsets(packing))
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    state = q.new_empty(0, dtype=torch.int64) if seed is None else seed
    return out, _mark_blind(_shifted(lse, k, packing, options)).detach(), q.new_empty(0), state


def _backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    lse: Tensor,
    targets: tuple[Tensor | None, ...],
    packing: Any,
    options: dict[str, Any],
    rng_state: Tensor | None,
) -> None:
    for name, target, like in zip(("dq", "dk", "dv"), targets, inputs, strict=True):
        if target is not None:
            require_axes(name, target, like.shape)
    if options["dropout_p"] and rng_state is None:
        raise tt.InvalidArgument("rng_state is None; with dropout, forward's is needed")
    q, k, v = inputs
    lse = _shifted(lse.detach(), k, packing, options, sign=-1)
    lse = lse.nan_to_num(nan=math.nan, posinf=-math.inf, neginf=-math.inf)
    seed = rng_state if options["dropout_p"] else None
    try:
        gradients = attention_backward(
            q, k, v, lse=lse, dropout_seed=seed, **options, **_offsets(packing)
        )
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    for target, gradient in zip(targets, gradients[:3], strict=True):
        if target is not None:
            target.detach().copy_(gradient)
