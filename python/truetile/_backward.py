"""The two passes without autograd and with a given seed: for NumPy, for timing and for rings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truetile._arrays import kind_of
from truetile._attention import Window

if TYPE_CHECKING:
    Values = tuple[Any, ...]


def attention_forward(q: Any, k: Any, v: Any, out: Any = None, **keywords: Any) -> tuple[Any, Any]:
    """Return (out, lse). `out` may be float32. The keywords are those of `attention_backward`."""
    extras, packing, options = _grouped(**keywords)
    tensors = (q, k, v, *extras, out)
    kind = kind_of("q", q)
    out, lse = kind.core.attention(kind, tensors, packing, options, True, kind.settings())
    return out, lse


def attention_with_residual(q: Any, k: Any, v: Any, **keywords: Any) -> tuple[Any, Any, Any]:
    """Return (out, lse, residual). The last is opaque, and holds 8 more bits of a 16-bit `out`."""
    extras, packing, options = _grouped(**keywords)
    kind = kind_of("q", q)
    out, lse, residual = kind.core.attention_with_residual(
        kind, (q, k, v, *extras), packing, options, kind.settings()
    )
    return out, lse, residual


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
) -> tuple[Any, Any, Any, Any]:
    """Return (dq, dk, dv, dsinks) for the call that gave `out` and `lse` from these arguments.

    The keywords are the offsets and options of `varlen_attention`, without `out` and `return_lse`.
    With dropout, `dropout_seed` is forward's: an array of one int64 on the device of q.
    dsinks is float32, or None without sinks. Give `residual` or a float32 `out`: with neither, dq
    and dk inherit the rounding of `out`, which is large where values share a common part.
    """
    extras, packing, options = _grouped(**keywords)
    results = (out, lse, dout, dlse, residual)
    kind = kind_of("q", q)
    dq, dk, dv, dsinks = kind.core.attention_backward(
        kind, (q, k, v, *extras), packing, options, results, kind.settings()
    )
    return dq, dk, dv, dsinks


def _grouped(
    *,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    dropout_p: float = 0.0,
    dropout_seed: Any = None,
) -> tuple[Values, Values, Values]:
    dense = cu_seqlens_q is None and cu_seqlens_k is None
    return (
        (sinks, alibi_slopes),
        () if dense else (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        (causal, window, scale, softcap, deterministic, dropout_p, dropout_seed),
    )
