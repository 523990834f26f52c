from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from truetile._arrays import kind_of

Array = TypeVar("Array")
Window = tuple[int | None, int | None]

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class ForwardOptions(TypedDict, Generic[Array], total=False):
        causal: bool
        window: Window
        scale: float | None
        softcap: float | None
        sinks: Array | None
        alibi_slopes: Array | None
        out: Array | None

    class Options(ForwardOptions[Array], total=False):
        dropout_p: float
        deterministic: bool

    class VarlenOptions(Options[Array], total=False):
        max_seqlen_q: int | None
        max_seqlen_k: int | None


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[Options[Array]],
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[Options[Array]]
) -> tuple[Array, Array]: ...
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Compute softmax(scale * q k^T) v on torch tensors or NumPy arrays.

    Query i sits at position p = i + keys - queries. A query that sees no key gets output 0 and
    LSE -inf. With torch, both results are differentiable in q, k, v and sinks. Under
    torch.autocast, q, k and v are cast to its dtype.

    Args:
        q: (batch, queries, heads, head_dim), float16 or bfloat16; on the CPU also float32.
        k: (batch, keys, kv_heads, head_dim). `heads` is a multiple of `kv_heads`.
        v: (batch, keys, kv_heads, value_dim). Both dims are multiples of 8 up to 256.
        causal: Hide the keys after p.
        window: (left, right) shows only keys p - left to p + right. None or -1 is unbounded.
        scale: head_dim ** -0.5 by default.
        softcap: Replace each score s by softcap * tanh(s / softcap).
        sinks: (heads,) logits that join each softmax's denominator.
        alibi_slopes: (heads,) or (batch, heads). Subtracts slope * |p - key| from each score.
        dropout_p: Drop each weight with this probability, below 1, and scale the others up. The
            seed comes from the default generator of q's device, or from np.random. The LSE is that
            without dropout.
        deterministic: Make backward give the same bits on every run, as forward always does.
        return_lse: Also return the float32 log-sum-exp, (batch, heads, queries).
        out: Write the result, (batch, queries, heads, value_dim), into this array.
            Refused when a gradient is wanted.
    """
    kind = kind_of("q", q)
    if kind.may_autocast():
        q, k, v = kind.autocast((q, k, v), out)
    tensors = (q, k, v, sinks, alibi_slopes, out)
    seed = kind.dropout_seed(q, dropout_p)
    options = (causal, window, scale, softcap, deterministic, dropout_p, seed)
    core = kind.autograd if kind.wants_gradient(tensors) else kind.core
    return core.attention(kind, tensors, (), options, return_lse, kind.settings())


@overload
def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[VarlenOptions[Array]],
) -> Array: ...
@overload
def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    return_lse: Literal[True],
    **options: Unpack[VarlenOptions[Array]],
) -> tuple[Array, Array]: ...
def varlen_attention(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Compute `attention` on sequences of any lengths that are packed end to end.

    Rows outside every sequence get output 0, LSE -inf and gradient 0. The arguments that are not
    listed here are those of `attention`.

    Args:
        q: (total_queries, heads, head_dim).
        k: (total_keys, kv_heads, head_dim).
        v: (total_keys, kv_heads, value_dim).
        cu_seqlens_q: (sequences + 1,) int32 or int64, on the device of q. Sequence i has the
            queries from cu_seqlens_q[i] up to cu_seqlens_q[i + 1].
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: A hint for choosing a kernel. A wrong one can only cost time.
        max_seqlen_k: The same for the keys.
        alibi_slopes: (heads,) or (sequences, heads).
        return_lse: Also return the float32 log-sum-exp, (heads, total_queries).
        out: Write the result, (total_queries, heads, value_dim), into this array.
    """
    kind = kind_of("q", q)
    if kind.may_autocast():
        q, k, v = kind.autocast((q, k, v), out)
    tensors = (q, k, v, sinks, alibi_slopes, out)
    packing = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    seed = kind.dropout_seed(q, dropout_p)
    options = (causal, window, scale, softcap, deterministic, dropout_p, seed)
    core = kind.autograd if kind.wants_gradient(tensors) else kind.core
    return core.attention(kind, tensors, packing, options, return_lse, kind.settings())
