"""The ops under torch.ops.truetile. Their schemas follow from _core.FIELDS."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from truetile._config import run_with, settings
from truetile._core import FIELDS
from truetile._formats import (
    PACKING,
    REPACKED_BYTES,
    Parts,
    is_repacked,
    plain_scales_dtype,
    scales_shape,
    value_shape,
)
from truetile._mask_parts import ENTRY_WORDS, MASK_SIDE, WORD_BITS
from truetile._torch import flops
from truetile._torch.autograd import Attention, Call, FirstDerivative, GroupedMm, Merge
from truetile._torch.batching import Rule, as_one_batch, one_by_one
from truetile._torch.flops import Arguments
from truetile._torch.operation import EAGER, Attending, Fields, Function, Operation
from truetile._torch.parameters import Values

_CORE = EAGER.ops


def _operation(
    name: str, returns: str, fake: Function, run: Function | None = None, **rules: Any
) -> Operation:
    """The op of the method of that name."""
    return Operation(name, FIELDS[name], returns, run or getattr(_CORE, name), fake, **rules)


def _empty_results(q: torch.Tensor, value_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    *batch, queries, heads, _ = q.shape
    dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    return (
        q.new_empty((*batch, queries, heads, value_dim), dtype=dtype),
        q.new_empty((*batch, heads, queries), dtype=torch.float32),
    )


def _fake_attention(call: Arguments) -> Values:
    return _empty_results(call.q, call.v.shape[-1])


def _empty_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Contiguous, as everything that _core allocates."""
    return tensor.new_empty(tensor.shape, dtype=dtype)


class Passes:
    """The ops of dense, packed or masked attention.

    When a gradient is wanted, the forward op gives way to the one that also returns the residual.
    """

    def __init__(self, name: str, vmap: Rule) -> None:
        self._forward, self._backward = getattr(_CORE, name), getattr(_CORE, f"{name}_backward")
        self.forward = Attending(
            name,
            FIELDS[name],
            self._forward,
            _fake_attention,
            flops.attention,
            differentiate=lambda call, _: self.with_residual.call(call)[:2],
            vmap=vmap,
        )
        self.with_residual: Operation = Operation(
            f"{name}_with_residual",
            FIELDS[name],
            "(Tensor, Tensor, Tensor)",
            self._run_with_residual,
            self._fake_with_residual,
            differentiate=lambda call, forward: Attention.record(
                call, forward, self.backward_with_residual.call
            ),
            count=flops.attention,
            vmap=vmap,
        )
        backward = partial(
            Operation,
            differentiate=FirstDerivative.record,
            count=flops.attention_backward,
            vmap=vmap,
        )
        self._define_backward(name, FIELDS[f"{name}_backward"], backward)

    def _define_backward(
        self, name: str, fields: Fields, backward: Callable[..., Operation]
    ) -> None:
        self.backward_with_residual = backward(
            f"{name}_backward_with_residual",
            {**fields} | {"residual": "Tensor"},
            "(Tensor, Tensor, Tensor, Tensor)",
            self._run_backward,
            self._fake_backward,
        )
        # This one leaves out the gradient of absent sinks.
        self.backward = backward(
            f"{name}_backward",
            {key: type for key, type in fields.items() if key != "residual"},
            "Tensor[]",
            lambda **call: list(self._run_backward(**call))[: 3 + (call["sinks"] is not None)],
            lambda call: list(self._fake_backward(call))[: 3 + (call.sinks is not None)],
        )

    def _run_with_residual(self, **call: Any) -> Values:
        out, lse, residual = self._forward(**call, return_lse=True, return_residual=True)
        # Backward may run on a thread that does not see these settings, and a graph passes it
        # nothing but tensors.
        lse.untyped_storage().truetile_settings = settings.get()
        return out, lse, residual

    def _run_backward(self, **call: Any) -> Values:
        """Without sinks, their gradient is an empty tensor that only holds its place."""
        chosen = getattr(call["lse"].untyped_storage(), "truetile_settings", settings.get())
        dq, dk, dv, dsinks, *dbiases = run_with(chosen, self._backward, call)
        return dq, dk, dv, call["lse"].new_empty(0) if dsinks is None else dsinks, *dbiases

    def _fake_with_residual(self, call: Arguments) -> Values:
        out, lse = _fake_attention(call)
        columns = 0 if out.dtype == torch.float32 else out.shape[-1]
        return out, lse, lse.new_empty((*lse.shape, columns), dtype=torch.uint8)

    def _fake_backward(self, call: Arguments) -> Values:
        dsinks = call.q.new_empty(
            0 if call.sinks is None else call.sinks.shape, dtype=torch.float32
        )
        return _empty_like(call.q), _empty_like(call.k), _empty_like(call.v), dsinks


class MaskedPasses(Passes):
    """One backward op serves with and without a residual, and adds the wanted biases' gradients."""

    def _define_backward(
        self, name: str, fields: Fields, backward: Callable[..., Operation]
    ) -> None:
        self.backward = self.backward_with_residual = backward(
            f"{name}_backward",
            {key: "bool" if type == "request" else type for key, type in fields.items()},
            "Tensor[]",
            lambda **call: list(self._run_backward(**call)),
            lambda call: [
                *self._fake_backward(call),
                *([_empty_like(call.bias)] if call.return_dbias else []),
                *([_empty_like(call.relative_bias)] if call.return_drelative_bias else []),
            ],
        )


def _fake_bits(call: Arguments) -> Any:
    *rows, keys = call.visible.shape
    return call.visible.new_empty((*rows, (keys + WORD_BITS - 1) // WORD_BITS), dtype=torch.int32)


def _fake_intervals(call: Arguments) -> Any:
    batch, heads, queries, intervals = call.starts.shape
    return call.starts.new_empty((batch, heads, intervals, queries, 2), dtype=torch.int32)


def _fake_indices(call: Arguments) -> Values:
    """As large as MaskIndex::sized() in kernels/mask/params.hpp makes them."""
    elements = call.elements
    sides = [(size + MASK_SIDE - 1) // MASK_SIDE for size in (elements.shape[-2], call.keys)]

    def index(tiles: Any, blocks: Any) -> Any:
        runs, slots = torch.sym_max(blocks, 1), torch.sym_min(blocks, 32)
        if elements.ndim == 5:
            runs = torch.sym_min(runs, 4 * elements.shape[2] + 28)
            slots = torch.sym_min(slots, 2 * elements.shape[2] + 2)
        words = ENTRY_WORDS + 4 * runs + MASK_SIDE**2 // WORD_BITS * slots
        return elements.new_empty((*elements.shape[:2], tiles * words + 1))

    return index(*sides), index(*reversed(sides))


pack_mask = _operation("pack_mask", "Tensor", _fake_bits)
pack_intervals = _operation("pack_intervals", "Tensor", _fake_intervals)
index_mask = _operation("index_mask", "(Tensor, Tensor)", _fake_indices)
masked = MaskedPasses("masked_attention", one_by_one)
dense = Passes("attention", as_one_batch)
varlen = Passes("varlen_attention", one_by_one)
quantized, quantized_varlen = (
    Attending(name, FIELDS[name], getattr(_CORE, name), _fake_attention, flops.attention)
    for name in ("quantized_attention", "quantized_varlen_attention")
)

merge_backward = _operation(
    "merge_attention_backward",
    "Tensor[]",
    lambda call: [*map(_empty_like, call.outs + call.lses)],
    lambda **call: list(_CORE.merge_attention_backward(**call)),
    differentiate=FirstDerivative.record,
)
merge = _operation(
    "merge_attention",
    "(Tensor, Tensor)",
    lambda call: (_empty_like(call.outs[0]), _empty_like(call.lses[0], torch.float32)),
    differentiate=partial(Merge.record, backward=merge_backward.call),
)


def _on_cache(name: str, method: str, fields: Fields, count: flops.Formula) -> Attending:
    def fake(call: Arguments) -> Values:
        return _empty_results(call.q, call.v_cache.shape[-1])

    return Attending(name, fields, getattr(_CORE, method), fake, count)


def _kvcache(prefix: str) -> list[Attending]:
    """One op that only reads its cache, which torch treats far more lightly, and one that appends.

    The schemas have k and v later than _core, which must know them before the caches.
    """
    method = f"{prefix}kvcache_attention"
    order = [key for key in FIELDS[method] if key not in ("k", "v")]
    place = order.index("cu_seqlens_k_new")
    order[place:place] = "k", "v"
    fields = {key: FIELDS[method][key] for key in order}
    return [
        _on_cache(
            name, method, fields | {"k_cache": cache, "v_cache": cache}, flops.kvcache_attention
        )
        for name, cache in ((method, "Tensor"), (f"{prefix}kvcache_append_attention", "Tensor!"))
    ]


def _fake_decode(call: Arguments) -> Values:
    q = call.q_nope
    if q.ndim == 4:
        return _empty_results(q, q.shape[-1])
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


paged, masked_paged, quantized_paged = (
    _on_cache(name, name, FIELDS[name], flops.paged_attention)
    for name in ("paged_attention", "masked_paged_attention", "quantized_paged_attention")
)
kvcache = _kvcache("")
quantized_kvcache = _kvcache("quantized_")
append = _operation("append_kv", "()", lambda _: None)
mla = Attending(
    "mla_decode", FIELDS["mla_decode"], _CORE.mla_decode, _fake_decode, flops.mla_decode
)
packed_mla = Attending(
    "packed_mla_decode",
    FIELDS["packed_mla_decode"],
    _CORE.packed_mla_decode,
    lambda call: _empty_results(call.q_nope, call.q_nope.shape[-1]),
    flops.packed_mla_decode,
)


def _sparse(name: str) -> Attending:
    def fake(call: Arguments) -> Values:
        return _empty_results(call.q, flops.SPARSE_VALUE_DIM)

    return Attending(name, FIELDS[name], getattr(_CORE, name), fake, flops.sparse_attention)


def _fake_selection(call: Arguments) -> Values:
    slots = call.q.new_empty((call.q.shape[0], call.top_k), dtype=torch.int32)
    return slots, slots.new_empty(call.q.shape[0])


def _as_constant(_: Call, forward: Callable[[], Any]) -> Any:
    """Integers have no gradient to lose, so inputs that require one are no mistake."""
    return forward()


sparse = _sparse("sparse_attention")
sparse_with_maxima = _sparse("sparse_attention_with_maxima")
append_latent = _operation("append_latent", "()", lambda _: None)
select_keys = _operation(
    "select_keys",
    "(Tensor, Tensor)",
    _fake_selection,
    partial(_CORE.select_keys, return_lens=True),
    differentiate=_as_constant,
    count=flops.indexer,
)
select_keys_out = Operation(
    "select_keys_out",
    FIELDS["select_keys"] | {"out": "Tensor!"},
    "Tensor",
    lambda **call: _CORE.select_keys(**call, return_lens=True)[1],
    lambda call: _fake_selection(call)[1],
    differentiate=_as_constant,
    count=flops.indexer,
)
score_keys = _operation("score_keys", "()", lambda _: None, count=flops.indexer)


def _scales_dtype(format: str) -> Any:
    return getattr(torch, plain_scales_dtype(format))


def _quantize(**call: Any) -> list[torch.Tensor]:
    """Data and narrow scales leave as uint8, just as they enter."""
    data, scales, global_scale = _CORE.quantize(**call)
    codes = [data.view(torch.uint8), scales.view(_scales_dtype(call["format"]))]
    return codes if global_scale is None else [*codes, global_scale]


def _fake_quantize(call: Arguments) -> list[torch.Tensor]:
    x, format = call.x, call.format
    data = x.new_empty((*x.shape[:-1], x.shape[-1] // PACKING[format][0]), dtype=torch.uint8)
    shape = scales_shape(x.shape, format, call.swizzled)
    codes = [data, data.new_empty(shape, dtype=_scales_dtype(format))]
    return [*codes, x.new_empty((), dtype=torch.float32)] if format == "nvfp4" else codes


def _fake_dequantize(call: Arguments) -> Any:
    return call.t.data.new_empty(value_shape(call.t), dtype=call.dtype)


def _fake_conversion(call: Arguments) -> Any:
    shape = scales_shape(value_shape(call.t), call.t.format, not call.t.swizzled)
    return call.t.data.new_empty(shape, dtype=torch.uint8)


def _repack(t: Parts) -> Any:
    codes = _CORE.repack(t=t)
    return codes if is_repacked(codes) else codes.view(torch.uint8)


def _fake_repack(call: Arguments) -> Any:
    *rows, columns = value_shape(call.t)
    row_bytes = columns // PACKING[call.t.format][0]
    if is_repacked(call.t.data):
        return call.t.data.new_empty((*rows, row_bytes), dtype=torch.uint8)
    return call.t.data.new_empty((*rows, row_bytes // REPACKED_BYTES, 4), dtype=torch.int32)


def _fake_gemm(call: Arguments) -> Any:
    a = call.a.data if isinstance(call.a, Parts) else call.a
    return a.new_empty((a.shape[0], call.b.data.shape[0]), dtype=call.out_dtype or torch.bfloat16)


def _into(name: str) -> Operation:
    """The op that writes the `out` of the method of that name, and returns nothing."""

    def run(**call: Any) -> None:
        getattr(_CORE, name)(**call)

    fields = FIELDS[name] | {"out": "Tensor!"}
    return Operation(f"{name}_out", fields, "()", run, lambda _: None, count=getattr(flops, name))


# The released schema of the first has no global scale.
quantize = Operation(
    "quantize",
    {key: type for key, type in FIELDS["quantize"].items() if key != "global_scale"},
    "Tensor[]",
    _quantize,
    _fake_quantize,
)
quantize_calibrated = Operation(
    "quantize_calibrated", FIELDS["quantize"], "Tensor[]", _quantize, _fake_quantize
)
dequantize = _operation("dequantize", "Tensor", _fake_dequantize)
convert_scales = _operation(
    "convert_scales",
    "Tensor",
    _fake_conversion,
    lambda t: _CORE.convert_scales(t=t).view(torch.uint8),
)
repack = _operation("repack", "Tensor", _fake_repack, _repack)
scaled_mm = _operation("scaled_mm", "Tensor", _fake_gemm, count=flops.scaled_mm)
scaled_mm_out = _into("scaled_mm")


def _fake_grouped(call: Arguments) -> Any:
    a, b = (each.data if isinstance(each, Parts) else each for each in (call.a, call.b))
    usual = torch.bfloat16 if isinstance(call.a, Parts) else a.dtype
    return a.new_empty((a.shape[0], b.shape[1]), dtype=call.out_dtype or usual)


def _fake_weight_gradient(call: Arguments) -> Any:
    shape = call.offsets.shape[0] - 1, call.dout.shape[1], call.a.shape[1]
    return call.a.new_empty(shape, dtype=call.out_dtype)


def _step_of_grouped_backward(name: str, call: Call) -> Any:
    return {each.name: each for each in (dequantize, grouped_mm, weight_gradient)}[name].call(call)


weight_gradient = _operation(
    "grouped_mm_weight_gradient", "Tensor", _fake_weight_gradient, count=flops.weight_gradient
)
grouped_mm: Operation = _operation(
    "grouped_mm",
    "Tensor",
    _fake_grouped,
    differentiate=partial(GroupedMm.record, backward=_step_of_grouped_backward),
    count=flops.grouped_mm,
)
grouped_mm_out = _into("grouped_mm")
padded_grouped_mm = _operation("padded_grouped_mm", "()", lambda _: None, count=flops.grouped_mm)
moe = _operation("moe", "Tensor", lambda call: _empty_like(call.x), count=flops.moe)
moe_out = _into("moe")
