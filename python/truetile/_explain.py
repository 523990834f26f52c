import inspect
from collections.abc import Callable
from typing import Any

from truetile import _core
from truetile._arrays import kind_of
from truetile._attention import attention, varlen_attention
from truetile._config import settings
from truetile._kvcache import kvcache_attention
from truetile._mla import mla_decode
from truetile._paged import paged_attention
from truetile._scaled_mm import operands, scaled_mm
from truetile.errors import InvalidArgument

# The arguments in the tuples that _core takes.
_GROUPS = (
    ("q", "k", "v", "sinks", "alibi_slopes"),
    ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
    ("causal", "window", "scale", "softcap", "deterministic", "dropout_p"),
)
_PAGED_GROUPS = (
    ("q", "sinks", "alibi_slopes"),
    ("k_cache", "v_cache", "k_scale", "v_scale"),
    ("page_table", "kv_lens", "cu_seqlens_q"),
    ("causal", "window", "scale", "softcap", "num_splits"),
)
_KVCACHE_GROUPS = (
    *_PAGED_GROUPS[:2],
    ("cache_seqlens", "page_table", "cache_batch_idx", "cache_leftpad", "cu_seqlens_q"),
    ("k", "v", "cu_seqlens_k_new"),
    ("rotary_cos", "rotary_sin", "rotary_interleaved", "rotary_seqlens"),
    _PAGED_GROUPS[-1],
)
_MLA_GROUPS = (
    ("q_nope", "q_pe", "kv_cache", "page_table", "kv_lens", "kv_scale"),
    ("scale", "num_splits"),
)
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
    call = inspect.signature(_FORWARD_OF[name]).bind(*args, **kwargs)
    call.apply_defaults()
    target = (arch, compiler, settings.get())
    if name == "scaled_mm":
        a, b, *rest = call.arguments.values()
        kind, left, right = operands(a, b)
        return _core.explain_scaled_mm(kind.direct(), left, right, tuple(rest), *target)

    def values(group: tuple[str, ...]) -> tuple[Any, ...]:
        return tuple(call.arguments[key] for key in group if key in call.arguments)

    cast = [key for key in ("q", "k", "v", "q_nope", "q_pe") if key in call.arguments]
    kind = kind_of(cast[0], call.arguments[cast[0]]).direct()
    arrays = kind.autocast(values(tuple(cast)), *values(("k_cache", "kv_cache", "out")))
    call.arguments.update(zip(cast, arrays, strict=True))
    if name == "mla_decode":
        tensors, options = map(values, _MLA_GROUPS)
        return _core.explain_mla_decode(kind, tensors, options, *target)
    if name == "paged_attention":
        tensors, cache, requests, options = map(values, _PAGED_GROUPS)
        return _core.explain_paged_attention(kind, tensors, cache, requests, options, *target)
    if name == "kvcache_attention":
        tensors, cache, requests, new, rotary, options = map(values, _KVCACHE_GROUPS)
        return _core.explain_kvcache_attention(
            kind, tensors, cache, requests, new, rotary, options, *target
        )
    tensors, packing, options = map(values, _GROUPS)
    backward = name.endswith("_backward")
    return _core.explain_attention(kind, tensors, packing, (*options, None), backward, *target)
