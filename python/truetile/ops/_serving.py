"""The ops that read or write a cache."""

from typing import Any

import torch

from truetile import _core
from truetile._config import settings
from truetile.ops import _flops
from truetile.ops._attention import SCORE_OPTIONS, empty_results
from truetile.ops._operation import EAGER, Attending, Operation
from truetile.ops._parameters import Values

_QUERIES = "Tensor q, Tensor? sinks, Tensor? alibi_slopes"
_SCALES = "Tensor|float k_scale, Tensor|float v_scale"
_CACHE = f"Tensor k_cache, Tensor v_cache, {_SCALES}"
_WRITTEN_CACHE = f"Tensor! k_cache, Tensor! v_cache, {_SCALES}"
_OPTIONS = f"{SCORE_OPTIONS}, int num_splits"


def _attending(name: str, function: str, *groups: str) -> Attending:
    """For a function of _core that takes (q, sinks, alibi_slopes, out) and then a cache."""

    def run(out: Any, tensors: Values, *others: Values) -> Any:
        return getattr(_core, function)(EAGER, (*tensors, out), *others, True, settings.get())

    def fake(tensors: Values, cache: Values, *_: Values) -> Any:
        return empty_results(tensors[0], cache[1].shape[-1])

    return Attending(name, (_QUERIES, *groups, _OPTIONS), run, fake, getattr(_flops, function))


def _kvcache(name: str, cache: str) -> Attending:
    return _attending(
        name,
        "kvcache_attention",
        cache,
        "Tensor|int cache_seqlens, Tensor? page_table, Tensor? cache_batch_idx, "
        "Tensor? cache_leftpad, Tensor? cu_seqlens_q",
        "Tensor? k, Tensor? v, Tensor? cu_seqlens_k_new",
        "Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved, Tensor? rotary_seqlens",
    )


def _decode(out: Any, tensors: Values, options: Values) -> Any:
    return _core.mla_decode(EAGER, (*tensors, out), options, True, settings.get())


def _fake_decode(tensors: Values, options: Values) -> Any:
    q = tensors[0]
    if q.ndim == 4:
        return empty_results(q, q.shape[-1])
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


paged = _attending(
    "paged_attention",
    "paged_attention",
    _CACHE,
    "Tensor page_table, Tensor kv_lens, Tensor? cu_seqlens_q",
)
# Two, since torch treats a cache that is only read far more lightly.
kvcache_reading = _kvcache("kvcache_attention", _CACHE)
kvcache_appending = _kvcache("kvcache_append_attention", _WRITTEN_CACHE)
append = Operation(
    "append_kv",
    ("Tensor k, Tensor v", _WRITTEN_CACHE, "Tensor slots"),
    "()",
    lambda new, cache, slots: _core.append_kv(
        EAGER, new[0], new[1], cache, slots[0], settings.get()
    ),
    lambda *_: None,
)
mla = Attending(
    "mla_decode",
    (
        "Tensor q_nope, Tensor q_pe, Tensor kv_cache, Tensor page_table, Tensor kv_lens, "
        "Tensor|float kv_scale",
        "float scale, int num_splits",
    ),
    _decode,
    _fake_decode,
    _flops.mla_decode,
)
