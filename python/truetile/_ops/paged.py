from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from truetile._dispatch import backend_of, explainable
from truetile._ops.attention import Array, Window, is_quantized

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from truetile._ops.attention import ForwardOptions

    class PagedOptions(ForwardOptions[Array], total=False):
        cu_seqlens_q: Any
        num_splits: int | None


@overload
def paged_attention(
    q: Array,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    mask: Any = ...,
    return_lse: Literal[False] = ...,
    **options: Unpack[PagedOptions[Array]],
) -> Array: ...
@overload
def paged_attention(
    q: Array,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    mask: Any = ...,
    return_lse: Literal[True],
    **options: Unpack[PagedOptions[Array]],
) -> tuple[Array, Array]: ...
@explainable
def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    cu_seqlens_q: Any = None,
    causal: bool = True,
    window: Window = (None, None),
    mask: Any = None,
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
    """Compute `attention` of each request's last tokens to its keys in a paged cache.

    One call may mix prefills and decodes. Rows outside every request get output 0 and LSE -inf.
    It has no derivative. The arguments that are not listed here are those of `attention`.

    Args:
        q: (requests, queries, heads, head_dim), or (total_queries, heads, head_dim) with
            `cu_seqlens_q`.
        k_cache: (pages, page_size, kv_heads, head_dim), of q's dtype or float8_e4m3fn. It is never
            copied: its last stride is 1, and on a GPU its rows start on multiples of 16 bytes.
        v_cache: (pages, page_size, kv_heads, value_dim), likewise.
        page_table: (requests, max_pages) int32 or int64. Entries that no query needs are ignored.
        kv_lens: (requests,) int32 or int64: the keys of each request, the new tokens included.
        cu_seqlens_q: (requests + 1,) int32 or int64. Request i has the queries from
            cu_seqlens_q[i] up to cu_seqlens_q[i + 1].
        mask: (total_queries, most_new_tokens) bool: which of its own request's new tokens each
            query sees, in place of the causal rule. Cached keys stay visible.
        alibi_slopes: (heads,) or (requests, heads).
        q_scale: As for `attention`. A float8_e4m3fn q needs such a cache too.
        k_scale: The cache holds key / k_scale. A positive float, or an array on the device of q:
            one element, (kv_heads,) or (requests, kv_heads). 1 by default.
        v_scale: The same for the values.
        num_splits: The parts, 1 to 1024, into which a GPU splits the keys of a request with few
            queries. If it is given, a request's bits do not depend on the other requests.
        return_lse: Also return the float32 log-sum-exp, (requests, heads, queries) or
            (heads, total_queries).
        out: Write the result, which is shaped like q but for value_dim, into this array.
    """
    backend = backend_of("q", q)
    if backend.may_autocast():
        (q,) = backend.autocast((q,), k_cache, out)
    tensors = (q, k_cache, v_cache, sinks, alibi_slopes, q_scale, k_scale, v_scale, out)
    backend.refuse_gradient("paged_attention", tensors)
    ops = backend.ops
    run: Any = ops.paged_attention
    if is_quantized(q, q_scale):
        run = partial(ops.quantized_paged_attention, mask=mask, q_scale=q_scale)
    elif mask is not None:
        run = partial(ops.masked_paged_attention, mask=mask)
    return run(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        page_table=page_table,
        kv_lens=kv_lens,
        cu_seqlens_q=cu_seqlens_q,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        k_scale=k_scale,
        v_scale=v_scale,
        num_splits=num_splits,
        return_lse=return_lse,
        out=out,
    )


def append_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Write new keys and values into a paged cache, divided by its scales. It has no derivative.

    Args:
        k: (tokens, kv_heads, head_dim), float16, bfloat16 or float32, with any strides.
        v: (tokens, kv_heads, value_dim), of the same dtype.
        k_cache: As for `paged_attention`, of k's dtype or float8_e4m3fn. The latter is rounded to
            nearest even, and saturates at 448.
        v_cache: Likewise. It may interleave with k_cache.
        slots: (tokens,) int32 or int64. Token i goes to position slots[i] % page_size of page
            slots[i] // page_size. A slot of -1 is skipped.
        k_scale: As for `paged_attention`, but the same for all requests.
        v_scale: The same for the values.
    """
    backend = backend_of("k", k)
    if backend.may_autocast():
        k, v = backend.autocast((k, v), k_cache, k)
    backend.refuse_gradient("append_kv", (k, v, k_cache, v_cache, k_scale, v_scale))
    backend.ops.append_kv(
        k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots, k_scale=k_scale, v_scale=v_scale
    )
