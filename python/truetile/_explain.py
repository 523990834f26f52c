import inspect
from collections.abc import Callable
from typing import Any

from truetile import _core
from truetile._arrays import kind_of
from truetile._attention import attention
from truetile._config import settings
from truetile.errors import InvalidArgument

_TENSORS = ("q", "k", "v", "sinks", "alibi_slopes")
_OPTIONS = ("causal", "window", "scale", "softcap", "deterministic")


def explain(
    op: Callable[..., Any] | str,
    *args: Any,
    arch: str | None = None,
    compiler: str | None = None,
    **kwargs: Any,
) -> _core.Plan:
    """Say which kernel would serve `op(*args, **kwargs)`, and why, without running anything.

    `op` is an operation or its name. `arch` ("sm_90") and `compiler` ("12.9") plan for another
    machine; the tensors may then be on the CPU.
    """
    if op not in (attention, "attention"):
        raise InvalidArgument(f"op is {op!r}; truetile.attention or 'attention' is accepted")
    call = inspect.signature(attention).bind(*args, **kwargs)
    call.apply_defaults()
    tensors = tuple(call.arguments[name] for name in _TENSORS)
    options = tuple(call.arguments[name] for name in _OPTIONS)
    kind = kind_of("q", tensors[0])
    return _core.explain_attention(kind, tensors, options, arch, compiler, settings.get())
