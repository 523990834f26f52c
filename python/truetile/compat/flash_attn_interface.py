"""The functions of FlashAttention-3's `flash_attn_interface`, with its signatures and conventions.

A negative window bound is unbounded. A query that sees no key has LSE -inf, or +inf if k is empty.
`attention_chunk` raises `tt.Unsupported` on a packed batch, on a cache and with FP8 queries.
With `qv`, which has dim 512 beside a head dim of 64, scores are q . k + qv . v.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

import truetile as tt
from truetile._values import SCALES
from truetile.compat import _flash_latent as latent
from truetile.compat._arguments import (
    REFUSALS,
    count,
    flag,
    renamed,
    require_axes,
    require_tensor,
)
from truetile.compat._flash import (
    NAMES,
    WindowSize,
    check_hints,
    combined,
    length_hint,
    softcap_of,
    unpacked,
    window_of,
)
from truetile.compat._flash_varlen import attend

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_NAMES = NAMES | {
    "kvcache_attention": "flash_attn_with_kvcache",
    "q_scale": "q_descale",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`tt.attention`: q is (batch, queries, heads, dim), k and v (batch, keys, kv_heads, dim).

    Returns the output, or with `return_attn_probs` (output, LSE).
    """
    scales = _scales(q, q_descale, k_descale, v_descale)
    if attention_chunk != 0 and getattr(q, "dtype", None) == torch.float8_e4m3fn:
        _require_no_chunks(attention_chunk)
    check_hints(num_splits, pack_gqa)
    wants_lse = flag("return_attn_probs", return_attn_probs)
    chunks = _chunks(count("attention_chunk", attention_chunk), q, k)
    options: dict[str, Any] = {
        "causal": flag("causal", causal),
        "window": window_of(window_size),
        "scale": softmax_scale,
        "softcap": softcap_of(softcap),
        "deterministic": flag("deterministic", deterministic),
        "return_lse": wants_lse,
    }
    try:
        with _leaving(sm_margin):
            if qv is None:
                results = tt.attention(q, k, v, mask=chunks, **options, **scales)
            else:
                latent.require_served(q, qv, options, attention_chunk=chunks)
                batch = latent.count_requests(q, None)
                require_axes("k", k, (batch, "keys", "kv_heads", "head_dim"))
                keys = latent.cached_keys(q, k, v, None, None, None, batch)
                results = latent.attend(q, qv, keys, None, options)
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    return _with_lse(results, k) if wants_lse else results


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv of (batch, length, 3, heads, dim).

    With `num_heads_q`, it may also be (batch, length, heads + 2 * kv_heads, dim).
    """
    q, k, v = _split_heads(qkv, num_heads_q)
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`tt.varlen_attention`: q is (total_queries, heads, dim), k and v (total_keys, kv_heads, dim).

    `seqused_q` and `seqused_k`, (batch,), keep only the start of each sequence. The other rows get
    output and gradient 0. Returns as `flash_attn_func` does.
    """
    scales = _scales(q, q_descale, k_descale, v_descale)
    _require_no_chunks(attention_chunk)
    check_hints(num_splits, pack_gqa)
    options: dict[str, Any] = {
        "max_seqlen_q": length_hint("max_seqlen_q", max_seqlen_q),
        "max_seqlen_k": length_hint("max_seqlen_k", max_seqlen_k),
        "causal": flag("causal", causal),
        "window": window_of(window_size),
        "scale": softmax_scale,
        "softcap": softcap_of(softcap),
        "deterministic": flag("deterministic", deterministic),
        "return_lse": flag("return_attn_probs", return_attn_probs),
    }
    try:
        with _leaving(sm_margin):
            if qv is None:
                lengths = (cu_seqlens_q, seqused_q), (cu_seqlens_k, seqused_k)
                results = attend(q, k, v, *lengths, {**options, **scales})
            else:
                latent.require_served(q, qv, options, seqused_q=seqused_q)
                batch, longest = latent.count_requests(q, cu_seqlens_q), options["max_seqlen_k"]
                keys = latent.packed_keys(q, k, v, cu_seqlens_k, seqused_k, longest, batch)
                results = latent.attend(q, qv, keys, cu_seqlens_q, options)
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    return _with_lse(results, k) if options["return_lse"] else results


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`tt.kvcache_attention`: rotate and append k and v in place, then attend to the caches.

    `k_descale` and `v_descale`, (batch, kv_heads), go with an FP8 cache, whatever the queries are.
    Returns the output, or (output, LSE, two empty tensors in place of the results of each split).
    It has no derivative.
    """
    _scales(q, q_descale)
    _require_no_chunks(attention_chunk)
    length_hint("max_seqlen_q", max_seqlen_q)
    wants_lse = flag("return_softmax_lse", return_softmax_lse)
    if scheduler_metadata is not None:
        require_tensor("scheduler_metadata", scheduler_metadata)
    if k_descale is not None:
        _check_descale("k_descale", k_descale, k_cache, q, cu_seqlens_q)
    if v_descale is not None:
        _check_descale("v_descale", v_descale, k_cache, q, cu_seqlens_q)
    try:
        with _leaving(sm_margin):
            if qv is None:
                results = tt.kvcache_attention(
                    q,
                    k_cache,
                    v_cache,
                    k,
                    v,
                    cache_seqlens=cache_seqlens,
                    page_table=page_table,
                    cache_batch_idx=cache_batch_idx,
                    cache_leftpad=cache_leftpad,
                    cu_seqlens_q=cu_seqlens_q,
                    cu_seqlens_k_new=cu_seqlens_k_new,
                    rotary_cos=rotary_cos,
                    rotary_sin=rotary_sin,
                    rotary_interleaved=flag("rotary_interleaved", rotary_interleaved),
                    # Callers pass it even without a rotation.
                    rotary_seqlens=None if rotary_cos is None else rotary_seqlens,
                    causal=flag("causal", causal),
                    window=window_of(window_size),
                    scale=softmax_scale,
                    softcap=softcap_of(softcap),
                    q_scale=q_descale,
                    k_scale=k_descale,
                    v_scale=v_descale,
                    num_splits=check_hints(num_splits, pack_gqa),
                    return_lse=wants_lse,
                )
            else:
                options = {
                    "causal": flag("causal", causal),
                    "window": window_of(window_size),
                    "scale": softmax_scale,
                    "softcap": softcap_of(softcap),
                    "num_splits": check_hints(num_splits, pack_gqa),
                    "return_lse": wants_lse,
                }
                latent.require_served(
                    *(q, qv, options),
                    cache_leftpad=cache_leftpad,
                    rotary_cos=rotary_cos,
                    rotary_sin=rotary_sin,
                    k_descale=k_descale,
                    v_descale=v_descale,
                )
                batch = latent.count_requests(q, cu_seqlens_q)
                places = page_table, cache_batch_idx, cache_seqlens
                keys = latent.cached_keys(q, k_cache, v_cache, *places, batch)
                keys = latent.appended(keys, k, v, cu_seqlens_k_new)
                results = latent.attend(q, qv, keys, cu_seqlens_q, options)
    except REFUSALS as error:
        raise renamed(error, _NAMES) from None
    if not wants_lse:
        return results
    out, lse = _with_lse(results, k_cache)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges attention over separate keys. The parts lie along the first axis."""
    return combined(out_partial, lse_partial, out, out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Make the `scheduler_metadata` that `flash_attn_with_kvcache` takes: one int32 zero.

    Every call divides its work on the GPU, so it depends on no argument and never goes stale.
    """
    require_axes("cache_seqlens", cache_seqlens, (batch_size,))
    _require_no_chunks(attention_chunk)
    check_hints(num_splits, pack_gqa)
    count("sm_margin", sm_margin)
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


def _leaving(sm_margin: int) -> AbstractContextManager[None]:
    """A compiled graph takes its settings from the `tt.config` in which it runs."""
    margin = count("sm_margin", sm_margin)
    return (
        nullcontext()
        if margin == 0 or torch.compiler.is_compiling()
        else tt.config(sm_margin=margin)
    )


def _chunks(size: int, q: Tensor, k: Tensor) -> tt.Mask | None:
    """Each query sees the chunk of keys in which its position lies."""
    if size == 0:
        return None
    for name, tensor in (("q", q), ("k", k)):
        require_axes(name, tensor, ("batch", "length", "heads", "head_dim"))
    keys = k.shape[1]
    positions = torch.arange(keys - q.shape[1], keys, device=q.device)[None, None, :, None]
    starts = positions - positions % size
    return tt.Mask.from_intervals(starts, starts + size, keys)


def _require_no_chunks(attention_chunk: int) -> None:
    if attention_chunk != 0:
        raise tt.Unsupported(
            f"attention_chunk is {attention_chunk!r}, on a packed batch, a cache or FP8; "
            "there only 0 is accepted, and flash_attn_func takes chunks"
        )


def _with_lse(results: tuple[Tensor, Tensor], k: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = results
    return results if 0 not in k.shape else (out, torch.full_like(lse, math.inf))


def _split_heads(qkv: Tensor, num_heads_q: int | None) -> Any:
    require_tensor("qkv", qkv)
    heads = None if num_heads_q is None else count("num_heads_q", num_heads_q, 1)
    if heads is None or qkv.ndim != 4:
        parts = unpacked("qkv", qkv, "batch", "length")
        if heads is not None and heads != qkv.shape[3]:
            raise tt.InvalidArgument(f"num_heads_q is {heads!r}, and qkv has {qkv.shape[3]} heads")
        return parts
    total = qkv.shape[2]
    if heads >= total or (total - heads) % 2 != 0:
        raise tt.InvalidArgument(
            f"num_heads_q is {heads!r}; of the {total} heads of qkv, it must leave as many for "
            "k as for v"
        )
    kv_heads = (total - heads) // 2
    return qkv.split((heads, kv_heads, kv_heads), 2)


def _scales(q: Tensor, *descales: Tensor | None) -> dict[str, Any]:
    """The keywords of those that are given. Beside 16-bit inputs, FlashAttention ignores them."""
    given = {
        name: descale
        for name, descale in zip(SCALES[: len(descales)], descales, strict=True)
        if descale is not None
    }
    for name in given:
        if getattr(q, "dtype", None) != torch.float8_e4m3fn:
            raise tt.Unsupported(
                f"{_NAMES[name]} is given; it is accepted only where q is float8_e4m3fn"
            )
    return given


def _check_descale(name: str, descale: Tensor, cache: Tensor, q: Tensor, cu_seqlens_q: Any) -> None:
    require_axes("k_cache", cache, ("rows", "keys", "kv_heads", "head_dim"))
    if cache.dtype != torch.float8_e4m3fn:
        # FlashAttention would not read it, and truetile would, so one caller would be surprised.
        raise tt.Unsupported(
            f"{name} is given with a cache of {cache.dtype}; it is accepted with float8_e4m3fn"
        )
    if cu_seqlens_q is None:
        require_axes("q", q, ("batch", "queries", "heads", "head_dim"))
    else:
        require_axes("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    require_axes(name, descale, (batch, cache.shape[2]))
