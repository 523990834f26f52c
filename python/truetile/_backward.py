"""The backward pass without autograd, for NumPy arrays and for timing it alone."""

from typing import Any

from truetile import _core
from truetile._arrays import kind_of
from truetile._attention import Window
from truetile._config import settings


def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    dout: Any,
    dlse: Any = None,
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
) -> tuple[Any, Any, Any, Any]:
    """Return (dq, dk, dv, dsinks) for the call that gave `out` and `lse` from these arguments.

    dsinks is float32, or None without sinks.
    """
    dense = cu_seqlens_q is None and cu_seqlens_k is None
    return _core.attention_backward(
        kind_of("q", q),
        (q, k, v, sinks, alibi_slopes),
        () if dense else (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        (causal, window, scale, softcap, deterministic),
        (out, lse, dout, dlse),
        settings.get(),
    )
