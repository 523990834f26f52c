from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Literal, overload

from truetile._dispatch import backend_of, explainable
from truetile._ops.attention import Array

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class SparseOptions(TypedDict, Generic[Array], total=False):
        q_pe: Any
        sinks: Any
        index_lens: Any
        cache_format: str | None
        num_splits: int | None
        out: Array | None


@overload
def sparse_attention(
    q: Array,
    kv_cache: Any,
    indices: Any,
    *,
    scale: float,
    return_lse: Literal[False] = ...,
    **options: Unpack[SparseOptions[Array]],
) -> Array: ...
@overload
def sparse_attention(
    q: Array,
    kv_cache: Any,
    indices: Any,
    *,
    scale: float,
    return_lse: Literal[True],
    **options: Unpack[SparseOptions[Array]],
) -> tuple[Array, Array]: ...
@explainable
def sparse_attention(
    q: Any,
    kv_cache: Any,
    indices: Any,
    *,
    scale: float,
    q_pe: Any = None,
    sinks: Any = None,
    index_lens: Any = None,
    cache_format: str | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Compute latent attention of each query to its own list of cache slots.

    A cached token is one key for all heads, and its first 512 columns are the value. A query that
    sees no key gets output 0, and without a sink LSE -inf. It has no derivative yet.

    Args:
        q: (queries, heads, 576 or 512), with any strides. float16 or bfloat16; on the CPU also
            float32.
        kv_cache: (pages, page_size, dim) of q's dtype, or the bytes of `cache_format`. It is never
            copied: its last stride is 1, and on a GPU its rows start on multiples of 16 bytes.
        indices: (queries, top_k) int32 or int64: slots, which are page * page_size + place. -1 is
            skipped, and a repeated slot counts again. Any other slot outside the pool touches no
            memory, and makes that query's results NaN.
        scale: Of the scores. It is the model's own, and does not follow from these dims.
        q_pe: (queries, heads, 64): the last 64 columns of a dim of 576, if q has only 512.
        sinks: (heads,): one more logit for each head, which has no value.
        index_lens: (queries,) int32 or int64: how many leading entries of each list count. The
            others take no time, whereas a -1 does.
        cache_format: "deepseek_v3.2" (656 bytes a token, for dim 576) or "deepseek_v4" (584 bytes,
            for dim 512), as `append_latent` writes them. Values are widened to q's dtype, which
            cannot be float16.
        num_splits: The parts, 1 to 1024, into which a GPU splits each list. If it is given, a
            query's bits do not depend on the other queries.
        return_lse: Also return the float32 log-sum-exp, (heads, queries).
        out: Write the result, (queries, heads, 512), into this array.
    """
    backend = backend_of("q", q)
    if backend.may_autocast():
        q, q_pe = backend.autocast((q, q_pe), kv_cache, out)
    backend.refuse_gradient("sparse_attention", (q, q_pe, kv_cache, sinks, out))
    return backend.ops.sparse_attention(
        q=q,
        kv_cache=kv_cache,
        indices=indices,
        q_pe=q_pe,
        sinks=sinks,
        index_lens=index_lens,
        cache_format=cache_format,
        scale=scale,
        num_splits=num_splits,
        return_lse=return_lse,
        out=out,
    )


def append_latent(kv: Any, kv_cache: Any, slots: Any, *, cache_format: str | None = None) -> None:
    """Write tokens into a paged cache that has one head. It has no derivative.

    Args:
        kv: (tokens, dim), float16, bfloat16 or float32, with any strides.
        kv_cache: (pages, page_size, dim) of kv's dtype, or uint8 with the bytes of `cache_format`.
        slots: (tokens,) int32 or int64, as in `append_kv`. A slot of -1 is skipped.
        cache_format: "deepseek_v3.2" or "deepseek_v4" for `sparse_attention`, or
            "deepseek_indexer" (dim + 4 bytes a token) for `select_keys`. Each group of columns gets
            the least power of two that brings it within e4m3's range as its scale.
    """
    backend = backend_of("kv", kv)
    if backend.may_autocast():
        (kv,) = backend.autocast((kv,), kv_cache, kv)
    backend.refuse_gradient("append_latent", (kv, kv_cache))
    backend.ops.append_latent(kv=kv, kv_cache=kv_cache, slots=slots, cache_format=cache_format)
