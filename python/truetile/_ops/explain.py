import inspect
from collections.abc import Callable
from typing import Any

from truetile import _core
from truetile._dispatch import EXPLAINABLE, backend_of
from truetile._mask import parts_of
from truetile._ops import experts
from truetile._ops.attention import is_quantized, with_masking
from truetile._ops.gemm import operands
from truetile._values import SCALES
from truetile.errors import InvalidArgument, Unsupported

_PLANNED = [name.removeprefix("explain_") for name in _core.FIELDS if name.startswith("explain_")]
_WANTED = ("return_dbias", "return_drelative_bias")
_OPERANDS = {"grouped_mm": ("a", "b"), "moe": ("x", "up", "down")}
_AUTOCAST = ("q", "k", "v", "q_nope", "q_pe")


def explain(
    op: Callable[..., Any] | str,
    *args: Any,
    arch: str | None = None,
    compiler: str | None = None,
    **kwargs: Any,
) -> _core.Plan:
    """Say which kernel would serve `op(*args, **kwargs)`, and why, without running anything.

    `op` is an operation or its name. "attention_backward" and "varlen_attention_backward" take the
    arguments of the forward call; with `return_dbias=True` or `return_drelative_bias=True`, the
    first includes that gradient. `arch` ("sm_90") and `compiler` ("12.9") plan for another
    machine; the tensors may then be on the CPU.
    """
    name = getattr(op, "__name__", op) if op in EXPLAINABLE.values() else op
    public = [each for each in _PLANNED if each.removesuffix("_backward") in EXPLAINABLE]
    if not isinstance(name, str) or name not in public:
        raise InvalidArgument(
            f"op is {op!r}; {', '.join(map(repr, public))} and truetile's functions of those "
            "names are accepted"
        )
    wanted = {
        key: kwargs.pop(key) for key in _WANTED if key in kwargs and name == "attention_backward"
    }
    bound = inspect.signature(EXPLAINABLE[name.removesuffix("_backward")]).bind(*args, **kwargs)
    bound.apply_defaults()
    call = bound.arguments
    if name == "scaled_mm":
        backend, call["a"], call["b"] = operands(call["a"], call["b"])
    elif name in _OPERANDS:
        keys = _OPERANDS[name]
        backend, taken = experts.operands(keys[0], [call[key] for key in keys])
        call.update(zip(keys, taken, strict=True))
    else:
        backend = backend_of(*next(iter(call.items())))
    if cast := [key for key in _AUTOCAST if key in call]:
        models = [call.get(key) for key in ("k_cache", "kv_cache", "out")]
        call.update(zip(cast, backend.autocast([call[key] for key in cast], *models), strict=True))
    if name.endswith("_backward"):
        del call["out"], call["return_lse"]
        scales = [call.pop(key) for key in SCALES]
        if is_quantized(call["q"], *scales) or call.pop("fast", False):
            raise Unsupported(f"op is {name!r}, and attention in 8 bits has no derivative")
    if name == "attention_backward":
        name, call = with_masking(name, call)
    elif name == "attention":
        name, call["mask"] = "quantized_attention", parts_of(call["mask"])
    elif "q_scale" in call:
        name = f"quantized_{name}"  # which has every field
    elif name == "mla_decode" and call["cu_seqlens_q"] is not None:
        name = "packed_mla_decode"
    elif name == "mla_decode":
        del call["cu_seqlens_q"]
    method: Callable[..., _core.Plan] = getattr(backend.direct, f"explain_{name}")
    return method(**call, **wanted, arch=arch, compiler=compiler)
