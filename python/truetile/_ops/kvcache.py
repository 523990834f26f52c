from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from truetile._dispatch import backend_of, explainable
from truetile._ops.attention import Array, Window, is_quantized

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from truetile._ops.paged import PagedOptions

    class KvcacheOptions(PagedOptions[Array], total=False):
        cache_seqlens: Any
        page_table: Any
        cache_batch_idx: Any
        cache_leftpad: Any
        cu_seqlens_k_new: Any
        rotary_cos: Any
        rotary_sin: Any
        rotary_interleaved: bool
        rotary_seqlens: Any


@overload
def kvcache_attention(
    q: Array,
    k_cache: Any,
    v_cache: Any,
    k: Any = ...,
    v: Any = ...,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[KvcacheOptions[Array]],
) -> Array: ...
@overload
def kvcache_attention(
    q: Array,
    k_cache: Any,
    v_cache: Any,
    k: Any = ...,
    v: Any = ...,
    *,
    return_lse: Literal[True],
    **options: Unpack[KvcacheOptions[Array]],
) -> tuple[Array, Array]: ...
@explainable
def kvcache_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    *,
    cache_seqlens: Any = None,
    page_table: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k_new: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    rotary_interleaved: bool = True,
    rotary_seqlens: Any = None,
    causal: bool = True,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Append new keys and values to a cache in place, and compute `paged_attention` to it.

    It has no derivative. The arguments that are not listed here are those of `paged_attention`.

    Args:
        k_cache: (rows, max_keys, kv_heads, head_dim), or with `page_table`
            (pages, page_size, kv_heads, head_dim). Dtypes and strides are as for `paged_attention`.
        v_cache: The same with value_dim.
        k: New keys, (requests, new, kv_heads, head_dim), or (total_new, kv_heads, head_dim) with
            `cu_seqlens_k_new`. They are written after each request's `cache_seqlens` keys.
            They have the dtype of q. Floats are divided by k_scale, and float8_e4m3fn is copied.
        v: Their values.
        cache_seqlens: The keys in the cache before this call, left padding included: an integer,
            or (requests,) int32 or int64. It is not updated. None means the whole cache.
        page_table: (rows, max_pages) int32 or int64.
        cache_batch_idx: (requests,) int32 or int64: the row of the cache, or of the page table,
            that each request uses. By default request i uses row i.
        cache_leftpad: (requests,) int32 or int64. The keys before it are not seen.
        cu_seqlens_k_new: (requests + 1,) int32 or int64, the offsets of packed k and v.
        rotary_cos: (positions, rotary_dim / 2). Rotates the first rotary_dim columns of q and of
            the new keys by their positions.
        rotary_sin: Likewise.
        rotary_interleaved: Pair column 2m with 2m + 1, instead of m with m + rotary_dim / 2.
        rotary_seqlens: (requests,) int32 or int64: the position of each request's first new token.
            `cache_seqlens` by default.
    """
    backend = backend_of("q", q)
    if backend.may_autocast():
        q, k, v = backend.autocast((q, k, v), k_cache, out)
    tables = (rotary_cos, rotary_sin, sinks, alibi_slopes, q_scale, k_scale, v_scale)
    backend.refuse_gradient("kvcache_attention", (q, k_cache, v_cache, k, v, out, *tables))
    if is_quantized(q, q_scale):
        run = partial(backend.ops.quantized_kvcache_attention, q, q_scale)
    else:
        run = partial(backend.ops.kvcache_attention, q)
    # In the order of its fields, since Python builds a dict for a call with over 15 keywords.
    return run(
        k,
        v,
        sinks,
        alibi_slopes,
        k_cache,
        v_cache,
        k_scale,
        v_scale,
        cache_seqlens,
        page_table,
        cache_batch_idx,
        cache_leftpad,
        cu_seqlens_q,
        cu_seqlens_k_new,
        rotary_cos,
        rotary_sin,
        rotary_interleaved,
        rotary_seqlens,
        causal,
        window,
        scale,
        softcap,
        num_splits,
        out,
        return_lse,
    )
