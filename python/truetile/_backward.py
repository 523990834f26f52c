"""The two passes without autograd and with a given seed: for NumPy, for timing and for rings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truetile._arrays import kind_of
from truetile._attention import Window

if TYPE_CHECKING:
    Values = tuple[Any, ...]


def attention_forward(q: Any, k: Any, v: Any, **keywords: Any) -> tuple[Any, Any]:
    """Return (out, lse). The keywords are those of `attention_backward`."""
    extras, packing, options = _grouped(**keywords)
    tensors = (q, k, v, *extras, None)
    kind = kind_of("q", q)
    out, lse = kind.core.attention(kind, tensors, packing, options, True, kind.settings())
    return out, lse


def attention_backward(
    q: Any, k: Any, v: Any, out: Any, lse: Any, dout: Any, dlse: Any = None, **keywords: Any
) -> tuple[Any, Any, Any, Any]:
    """Return (dq, dk, dv, dsinks) for the call that gave `out` and `lse` from these arguments.

    The keywords are the offsets and options of `varlen_attention`, without `out` and `return_lse`.
    With dropout, `dropout_seed` is forward's: an array of one int64 on the device of q.
    dsinks is float32, or None without sinks.
    """
    extras, packing, options = _grouped(**keywords)
    results = (out, lse, dout, dlse)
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
