from typing import Any, Literal, TypeVar, overload

from truetile import _core
from truetile._arrays import kind_of
from truetile._config import settings
from truetile.errors import Unsupported

Array = TypeVar("Array")
Window = tuple[int | None, int | None]


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = ...,
    window: Window = ...,
    scale: float | None = ...,
    softcap: float | None = ...,
    sinks: Array | None = ...,
    alibi_slopes: Array | None = ...,
    deterministic: bool = ...,
    return_lse: Literal[False] = ...,
    out: Array | None = ...,
) -> Array: ...
@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = ...,
    window: Window = ...,
    scale: float | None = ...,
    softcap: float | None = ...,
    sinks: Array | None = ...,
    alibi_slopes: Array | None = ...,
    deterministic: bool = ...,
    return_lse: Literal[True],
    out: Array | None = ...,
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
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Compute softmax(scale * q k^T) v on torch tensors or NumPy arrays.

    Query i sits at position p = i + keys - queries. A query that sees no key gets output 0 and
    LSE -inf.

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
        deterministic: Forward gives the same bits on every run, whatever this says.
        return_lse: Also return the float32 log-sum-exp, (batch, heads, queries).
        out: Write the result, (batch, queries, heads, value_dim), into this array.
    """
    kind = kind_of("q", q)
    tensors = (q, k, v, sinks, alibi_slopes, out)
    if kind.wants_gradient(tensors):
        raise Unsupported(
            "an argument requires grad, and this version has no backward pass; "
            "detach it or use torch.no_grad()"
        )
    options = (causal, window, scale, softcap, deterministic)
    result = _core.attention(kind, tensors, options, return_lse, out, settings.get())
    if out is not None:
        kind.mark_written(out)
    return result
