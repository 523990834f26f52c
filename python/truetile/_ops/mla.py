from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

from truetile._dispatch import backend_of, explainable
from truetile._ops.attention import Array

LATENT_DIM = 512
ROPE_DIM = 64

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class MlaOptions(TypedDict, Generic[Array], total=False):
        cu_seqlens_q: Any
        kv_scale: Any
        num_splits: int | None
        out: Array | None


@overload
def mla_decode(
    q_nope: Array,
    q_pe: Array,
    kv_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    scale: float,
    return_lse: Literal[False] = ...,
    **options: Unpack[MlaOptions[Array]],
) -> Array: ...
@overload
def mla_decode(
    q_nope: Array,
    q_pe: Array,
    kv_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    scale: float,
    return_lse: Literal[True],
    **options: Unpack[MlaOptions[Array]],
) -> tuple[Array, Array]: ...
@explainable
def mla_decode(
    q_nope: Any,
    q_pe: Any,
    kv_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    scale: float,
    cu_seqlens_q: Any = None,
    kv_scale: Any = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Compute multi-head latent attention of each request's last tokens to a paged cache.

    A cached token is one key of 576 columns for all heads, and its first 512 are the value. A query
    that sees no key gets output 0 and LSE -inf. It has no derivative.

    Args:
        q_nope: (requests, heads, 512), or (requests, queries, heads, 512) under a causal mask, with
            any strides. float16 or bfloat16; on the CPU also float32.
        q_pe: The same with 64 columns, which meet the last 64 of the keys.
        kv_cache: (pages, page_size, 576), of q_nope's dtype or float8_e4m3fn. It is never copied:
            its last stride is 1, and on a GPU its rows start on multiples of 16 bytes.
        page_table: (requests, max_pages) int32 or int64. Entries past a length are ignored.
        kv_lens: (requests,) int32 or int64: the keys of each request, the new tokens included.
        scale: Of the scores. It is the model's own, and does not follow from these dims.
        cu_seqlens_q: As in `paged_attention`. The queries are then (total_queries, heads, dim),
            and the LSE is (heads, total_queries).
        kv_scale: The cache holds key / kv_scale. A positive float, or an array of one element on
            the device of q_nope. 1 by default.
        num_splits: The parts, 1 to 1024, into which a GPU splits the keys of each request. If it is
            given, a request's bits do not depend on the other requests.
        return_lse: Also return the float32 log-sum-exp, (requests, heads) or
            (requests, heads, queries).
        out: Write the result, which is shaped like q_nope, into this array.
    """
    backend = backend_of("q_nope", q_nope)
    if backend.may_autocast():
        q_nope, q_pe = backend.autocast((q_nope, q_pe), kv_cache, out)
    backend.refuse_gradient("mla_decode", (q_nope, q_pe, kv_cache, kv_scale, out))
    run = backend.ops.mla_decode
    if cu_seqlens_q is not None:
        run = partial(backend.ops.packed_mla_decode, cu_seqlens_q=cu_seqlens_q)
    return run(
        q_nope=q_nope,
        q_pe=q_pe,
        kv_cache=kv_cache,
        page_table=page_table,
        kv_lens=kv_lens,
        scale=scale,
        kv_scale=kv_scale,
        num_splits=num_splits,
        return_lse=return_lse,
        out=out,
    )
