from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from truetile._backend import Backend
from truetile._dispatch import backend_of, explainable
from truetile._mask import Mask, parts_of
from truetile._values import to_flag, to_scalar

Array = TypeVar("Array")
Window = tuple[int | None, int | None]

_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
MASKING = ("mask", "bias", "relative_bias")
_DEFAULTS = {"causal": False, "window": (None, None), "deterministic": False, "dropout_p": 0.0}

if TYPE_CHECKING:
    from typing_extensions import TypedDict, Unpack

    class ForwardOptions(TypedDict, Generic[Array], total=False):
        causal: bool
        window: Window
        scale: float | None
        softcap: float | None
        sinks: Array | None
        alibi_slopes: Array | None
        q_scale: Any
        k_scale: Any
        v_scale: Any
        out: Array | None

    class Options(ForwardOptions[Array], total=False):
        dropout_p: float
        deterministic: bool

    class DenseOptions(Options[Array], total=False):
        mask: Mask | Array | None
        bias: Array | None
        relative_bias: Array | None
        fast: bool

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
    **options: Unpack[DenseOptions[Array]],
) -> Array: ...
@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[True],
    **options: Unpack[DenseOptions[Array]],
) -> tuple[Array, Array]: ...
@explainable
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: Window = (None, None),
    mask: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    bias: Any = None,
    relative_bias: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    fast: bool = False,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Compute softmax(scale * q k^T) v on torch tensors or NumPy arrays.

    Query i sits at position p = i + keys - queries. A query that sees no key gets output 0 and
    LSE -inf. With torch, both results are differentiable in q, k, v, sinks and the biases.
    Under torch.autocast, q, k and v are cast to its dtype.

    Args:
        q: (batch, queries, heads, head_dim), float16 or bfloat16; on the CPU also float32. With
            float8_e4m3fn there is no derivative, and the result is bfloat16 or like `out`.
        k: (batch, keys, kv_heads, head_dim). `heads` is a multiple of `kv_heads`.
        v: (batch, keys, kv_heads, value_dim). Both dims are multiples of 8 up to 512.
        causal: Hide the keys after p.
        window: (left, right) shows only keys p - left to p + right. None or -1 is unbounded.
        mask: A `Mask`, or a bool array that broadcasts to (batch, heads, queries, keys). A key is
            visible if the mask, `causal` and `window` all allow it.
        scale: head_dim ** -0.5 by default.
        softcap: Replace each score s by softcap * tanh(s / softcap).
        sinks: (heads,) logits that join each softmax's denominator.
        alibi_slopes: (heads,) or (batch, heads). Subtracts slope * |p - key| from each score.
        bias: Floats that broadcast to (batch, heads, queries, keys), added after softcap.
        relative_bias: (heads or 1, queries + keys - 1). Query i and key j add its entry
            j - i + queries - 1 in the same way.
        q_scale: A float8_e4m3fn q holds query / q_scale. A positive float, or an array on the
            device of q: one element, (kv_heads,) or (batch, kv_heads). 1 by default.
        k_scale: The same for the keys.
        v_scale: The same for the values.
        fast: Let a GPU round q and k to 8 bits, where every query sees many keys and none is
            hidden. That moves the result by about 1%. There is then no derivative.
        dropout_p: Drop each weight with this probability, below 1, and scale the others up. The
            seed comes from the default generator of q's device, or from np.random. The LSE is that
            without dropout.
        deterministic: Make backward give the same bits on every run, as forward always does.
        return_lse: Also return the float32 log-sum-exp, (batch, heads, queries).
        out: Write the result, (batch, queries, heads, value_dim), into this array.
            Refused when a gradient is wanted.
    """
    backend = backend_of("q", q)
    if backend.may_autocast():
        q, k, v = backend.autocast((q, k, v), out)
    tensors = (q, k, v, sinks, alibi_slopes, out, bias, relative_bias)
    ops = backend.autograd if backend.wants_gradient(tensors) else backend.ops
    if is_quantized(q, q_scale, k_scale, v_scale) or (fast is not False and to_flag("fast", fast)):
        backend.refuse_gradient("attention in 8 bits", (*tensors, q_scale, k_scale, v_scale))
        run: Callable[..., Any] = partial(
            ops.quantized_attention,
            mask=parts_of(mask),
            bias=bias,
            relative_bias=relative_bias,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            fast=fast,
        )
    elif mask is None and bias is None and relative_bias is None:
        run = ops.attention
    else:
        run = partial(
            ops.masked_attention, mask=parts_of(mask), bias=bias, relative_bias=relative_bias
        )
    return run(
        q=q,
        k=k,
        v=v,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        deterministic=deterministic,
        dropout_p=dropout_p,
        dropout_seed=seed_for(backend, q, dropout_p),
        return_lse=return_lse,
        out=out,
    )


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
@explainable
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
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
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
    backend = backend_of("q", q)
    if backend.may_autocast():
        q, k, v = backend.autocast((q, k, v), out)
    tensors = (q, k, v, sinks, alibi_slopes, out)
    ops = backend.autograd if backend.wants_gradient(tensors) else backend.ops
    if is_quantized(q, q_scale, k_scale, v_scale):
        backend.refuse_gradient("attention in 8 bits", (*tensors, q_scale, k_scale, v_scale))
        run: Callable[..., Any] = partial(
            ops.quantized_varlen_attention, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale
        )
    else:
        run = ops.varlen_attention
    return run(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        deterministic=deterministic,
        dropout_p=dropout_p,
        dropout_seed=seed_for(backend, q, dropout_p),
        return_lse=return_lse,
        out=out,
    )


def is_quantized(q: Any, q_scale: Any, k_scale: Any = None, v_scale: Any = None) -> bool:
    """Whether a call needs the operation that has these fields."""
    return q.dtype.itemsize == 1 or not (q_scale is None and k_scale is None and v_scale is None)


def seed_for(backend: Backend, q: Any, dropout_p: Any) -> Any:
    """None without dropout. _core refuses a bad number."""
    number = dropout_p if type(dropout_p) is float else to_scalar("dropout_p", dropout_p)
    is_on = isinstance(number, (float, int)) and number > 0
    return backend.library.draw_seed(q) if is_on else None


# The two passes without autograd and with a given seed: for NumPy, for timing and for rings.


def attention_forward(q: Any, k: Any, v: Any, out: Any = None, **keywords: Any) -> Any:
    """Return (out, lse). `out` may be float32. The keywords are those of `attention_backward`.

    `return_residual=True` adds a third result, which holds 8 more bits of a 16-bit `out`.
    """
    return _run("attention", q=q, k=k, v=v, out=out, return_lse=True, **keywords)


def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    dout: Any,
    dlse: Any = None,
    residual: Any = None,
    **keywords: Any,
) -> Any:
    """Return (dq, dk, dv, dsinks) for the call that gave `out` and `lse` from these arguments.

    The keywords are the offsets and options of `varlen_attention`, without `out` and `return_lse`.
    With dropout, `dropout_seed` is forward's: an array of one int64 on the device of q.
    dsinks is float32, or None without sinks. Give `residual` or a float32 `out`: with neither, dq
    and dk inherit the rounding of `out`, which is large where values share a common part.
    A dense call takes the mask and the biases of `attention`. `return_dbias=True` and
    `return_drelative_bias=True` then each add a result.
    """
    results = {"out": out, "lse": lse, "dout": dout, "dlse": dlse, "residual": residual}
    return _run("attention_backward", q=q, k=k, v=v, **results, **keywords)


def with_masking(name: str, call: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The method of _core.Operations for a dense call, and the keywords that it takes."""
    if any(call.get(key) is not None for key in MASKING):
        return f"masked_{name}", call | {"mask": parts_of(call.get("mask"))}
    return name, {key: value for key, value in call.items() if key not in MASKING}


def _run(name: str, **call: Any) -> Any:
    packing = {key: call.pop(key, None) for key in _PACKING}
    if packing["cu_seqlens_q"] is not None or packing["cu_seqlens_k"] is not None:
        name, call = f"varlen_{name}", call | packing
    else:
        name, call = with_masking(name, call)
    return getattr(backend_of("q", call["q"]).ops, name)(**_DEFAULTS | call)
