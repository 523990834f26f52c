import inspect
from collections.abc import Callable
from typing import Any

from truetile import _core
from truetile._dispatch import backend_of
from truetile._ops.attention import attention, varlen_attention
from truetile._ops.gemm import operands, scaled_mm
from truetile._ops.kvcache import kvcache_attention
from truetile._ops.mla import mla_decode
from truetile._ops.paged import paged_attention
from truetile.errors import InvalidArgument

_FORWARD_OF: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "varlen_attention": varlen_attention,
    "attention_backward": attention,
    "varlen_attention_backward": varlen_attention,
    "paged_attention": paged_attention,
    "kvcache_attention": kvcache_attention,
    "mla_decode": mla_decode,
    "scaled_mm": scaled_mm,
}


def explain(
    op: Callable[..., Any] | str,
    *args: Any,
    arch: str | None = None,
    compiler: str | None = None,
    **kwargs: Any,
) -> _core.Plan:
    """Say which kernel would serve `op(*args, **kwargs)`, and why, without running anything.

    `op` is an operation or its name. "attention_backward" and "varlen_attention_backward" take the
    arguments of the forward call. `arch` ("sm_90") and `compiler` ("12.9") plan for another
    machine; the tensors may then be on the CPU.
    """
    name = getattr(op, "__name__", op) if op in _FORWARD_OF.values() else op
    if not isinstance(name, str) or name not in _FORWARD_OF:
        raise InvalidArgument(
            f"op is {op!r}; truetile.attention, truetile.varlen_attention, "
            "truetile.paged_attention, truetile.kvcache_attention, truetile.mla_decode, "
            f"truetile.scaled_mm and the names {', '.join(map(repr, _FORWARD_OF))} are accepted"
        )
    bound = inspect.signature(_FORWARD_OF[name]).bind(*args, **kwargs)
    bound.apply_defaults()
    call = bound.arguments
    if name == "scaled_mm":
        backend, call["a"], call["b"] = operands(call["a"], call["b"])
    else:
        cast = [key for key in ("q", "k", "v", "q_nope", "q_pe") if key in call]
        backend = backend_of(cast[0], call[cast[0]])
        models = [call.get(key) for key in ("k_cache", "kv_cache", "out")]
        call.update(zip(cast, backend.autocast([call[key] for key in cast], *models), strict=True))
    if name.endswith("_backward"):
        del call["out"], call["return_lse"]
    method: Callable[..., _core.Plan] = getattr(backend.direct, f"explain_{name}")
    return method(**call, arch=arch, compiler=compiler)
