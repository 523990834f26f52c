"""The methods of _core.Operations, by way of the registered ops. This is what torch traces.

They check only what the shapes of their results depend on. The ops read the settings when they run.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from truetile import _core, _formats
from truetile._formats import PACKING, Parts
from truetile._torch import registry
from truetile._torch.autograd import Call, require_differentiable
from truetile._torch.backend import TorchBackend
from truetile._torch.operation import Attending, Operation
from truetile._torch.parameters import Values, is_dtensor
from truetile._values import to_flag, to_scalar
from truetile.errors import InvalidArgument

BACKEND = TorchBackend()
BACKEND.is_traced = True
BACKEND.ops = BACKEND.autograd = sys.modules[__name__]  # type: ignore[assignment]
_KVCACHE_FIELDS = tuple(_core.FIELDS["kvcache_attention"])
_QUANTIZED_KVCACHE_FIELDS = tuple(_core.FIELDS["quantized_kvcache_attention"])


def attention(**call: Any) -> Any:
    return _forward(registry.dense, call, axes=4)


def masked_attention(**call: Any) -> Any:
    return _forward(registry.masked, call, axes=4)


def masked_attention_backward(**call: Any) -> Values:
    return _backward(
        registry.masked, {"return_dbias": False, "return_drelative_bias": False, **call}
    )


def pack_mask(**call: Any) -> Any:
    return registry.pack_mask.call(call)


def pack_intervals(**call: Any) -> Any:
    _require_axes("starts", call["starts"], 4)
    return registry.pack_intervals.call(call)


def index_mask(**call: Any) -> Any:
    return registry.index_mask.call(call)


def varlen_attention(**call: Any) -> Any:
    return _forward(registry.varlen, call, axes=3)


def quantized_attention(**call: Any) -> Any:
    return _on_rows(registry.quantized, call, axes=4)


def quantized_varlen_attention(**call: Any) -> Any:
    return _on_rows(registry.quantized_varlen, call, axes=3)


def attention_backward(**call: Any) -> Values:
    return _backward(registry.dense, call)


def varlen_attention_backward(**call: Any) -> Values:
    return _backward(registry.varlen, call)


def merge_attention(**call: Any) -> Any:
    if not is_dtensor(call["outs"][0]):
        return registry.merge.call(call)
    from truetile._torch import sharded

    _require_axes("outs[0]", call["outs"][0], 3, 4)
    return sharded.merge_attention(call["outs"], call["lses"])


def merge_attention_backward(**call: Any) -> Values:
    return tuple(registry.merge_backward.call(call))


def paged_attention(**call: Any) -> Any:
    return _on_cache(registry.paged, call)


def masked_paged_attention(**call: Any) -> Any:
    return _on_cache(registry.masked_paged, call)


def quantized_paged_attention(**call: Any) -> Any:
    return _on_cache(registry.quantized_paged, call)


def kvcache_attention(*in_order: Any, **keywords: Any) -> Any:
    return _step(registry.kvcache, _KVCACHE_FIELDS, in_order, keywords)


def quantized_kvcache_attention(*in_order: Any, **keywords: Any) -> Any:
    return _step(registry.quantized_kvcache, _QUANTIZED_KVCACHE_FIELDS, in_order, keywords)


def append_kv(**call: Any) -> None:
    registry.append.call(call)


def mla_decode(**call: Any) -> Any:
    _require_axes("q_nope", call["q_nope"], 3, 4)
    return _attend(registry.mla.call, call)


def packed_mla_decode(**call: Any) -> Any:
    _require_axes("q_nope", call["q_nope"], 3)
    return _attend(registry.packed_mla.call, call)


def sparse_attention(**call: Any) -> Any:
    _require_axes("q", call["q"], 3)
    return _attend(registry.sparse.call, {"return_lse": False, **call})


def sparse_attention_with_maxima(**call: Any) -> Any:
    _require_axes("q", call["q"], 3)
    return _attend(registry.sparse_with_maxima.call, {"return_lse": False, **call})


def append_latent(**call: Any) -> None:
    registry.append_latent.call(call)


def select_keys(**call: Any) -> Any:
    _require_axes("q", call["q"], 3)
    top_k = to_scalar("top_k", call["top_k"])
    if top_k is None or (isinstance(top_k, int) and top_k < 1):
        raise InvalidArgument(f"top_k is {top_k}; 1 to 2^24 is accepted")
    wants_lens = to_flag("return_lens", call.get("return_lens", False))
    call = {"positions": False, **call}
    if call.get("out") is None:
        results = registry.select_keys.call(call)
    else:
        results = call["out"], registry.select_keys_out.call(call)
    return results if wants_lens else results[0]


def score_keys(**call: Any) -> None:
    registry.score_keys.call({"from_start": False, **call})


def value_shape(t: Parts) -> tuple[int, ...]:
    _require_format(t.format, t.swizzled)
    _require_axes("data", t.data, 2 if t.swizzled else 1, 8)
    _require_axes("scales", t.scales, max(t.data.ndim - 1, 1), t.data.ndim)
    return _formats.value_shape(t)


def quantize(**call: Any) -> Values:
    _require_format(call["format"], call["swizzled"])
    _require_axes("x", call["x"], 2 if call["swizzled"] else 1, 8)
    op = registry.quantize if call["global_scale"] is None else registry.quantize_calibrated
    data, scales, *global_scale = op.call(call)
    return data, scales, global_scale[0] if global_scale else None


def dequantize(**call: Any) -> Any:
    if call["dtype"] is None:
        raise InvalidArgument("dtype is None; float16, bfloat16 and float32 are accepted")
    return registry.dequantize.call(call)


def convert_scales(t: Parts) -> Any:
    _require_format(t.format, swizzled=True)
    if len(_formats.value_shape(t)) == 1:
        raise InvalidArgument(
            "data has 1 axis; swizzled scales need rows, so 2 or more are accepted"
        )
    return registry.convert_scales.call({"t": t}).view(t.scales.dtype)


def repack(t: Parts) -> Any:
    return registry.repack.call({"t": t})


def scaled_mm(**call: Any) -> Any:
    return _multiply(registry.scaled_mm, registry.scaled_mm_out, call, a=2, b=2)


def grouped_mm(**call: Any) -> Any:
    return _multiply(registry.grouped_mm, registry.grouped_mm_out, call, a=2, b=3)


def padded_grouped_mm(**call: Any) -> None:
    registry.padded_grouped_mm.call(call)


def grouped_mm_weight_gradient(**call: Any) -> Any:
    return registry.weight_gradient.call(call)


def moe(**call: Any) -> Any:
    return _multiply(registry.moe, registry.moe_out, call, x=2, up=3, down=3)


def _multiply(allocating: Operation, writing: Operation, call: Call, **axes: int) -> Any:
    for name, count in axes.items():
        if isinstance(call[name], tuple):
            _require_axes(name, call[name].data, count, count + 1)  # one more splits into blocks
        else:
            _require_axes(name, call[name], count)
    if call["out"] is None:
        return allocating.call(call)
    writing.call(call)
    return call["out"]


def _forward(passes: registry.Passes, call: Call, axes: int) -> Any:
    if call.get("return_residual"):
        return passes.with_residual.call(call)
    tensors = [
        call.get(name)
        for name in ("q", "k", "v", "sinks", "alibi_slopes", "bias", "relative_bias", "out")
    ]
    if BACKEND.wants_gradient(tensors):
        require_differentiable(call)
    return _on_rows(passes.forward, call, axes)


def _on_rows(ops: Attending, call: Call, axes: int) -> Any:
    for name in "qkv":
        _require_axes(name, call[name], axes)
    if not is_dtensor(call["q"]):
        return _attend(ops.call, call)
    from truetile._torch import sharded

    return _attend(lambda call: sharded.attention(ops, call), call)


def _backward(passes: registry.Passes, call: Call) -> Values:
    op = passes.backward if call["residual"] is None else passes.backward_with_residual
    dq, dk, dv, *others = op.call(call)
    return dq, dk, dv, None if call.get("sinks") is None else others[0], *others[1:]


def _step(ops: list[Attending], names: Values, in_order: Values, keywords: Call) -> Any:
    call = keywords or {name: in_order[place] for place, name in enumerate(names)}
    return _on_cache(ops[0] if call["k"] is None else ops[1], call)


def _on_cache(ops: Any, call: Call) -> Any:
    _require_axes("q", call["q"], 4 if call["cu_seqlens_q"] is None else 3)
    _require_axes("k_cache", call["k_cache"], 4)
    _require_axes("v_cache", call["v_cache"], 4)
    return _attend(ops.call, call)


def _attend(run: Callable[[Call], Any], call: Call) -> Any:
    wants_lse = to_flag("return_lse", call["return_lse"])
    results = run(call)
    return results if wants_lse else results[0]


def _require_format(format: Any, swizzled: bool) -> None:
    if not isinstance(format, str) or format not in PACKING:
        raise InvalidArgument(f"format is {format!r}; {', '.join(PACKING)} are accepted")
    if swizzled and _formats.has_float_scales(format):
        raise InvalidArgument(
            f"format is {format}, whose float32 scales have no swizzled layout; only linear "
            "scales are accepted"
        )


def _require_axes(name: str, tensor: Any, least: int, most: int | None = None) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgument(
            f"{name} has type {type(tensor).__name__}; a torch.Tensor is accepted"
        )
    if tensor.is_nested:
        raise InvalidArgument(
            f"{name} is a nested tensor; a dense one is accepted, and varlen_attention takes "
            "the values() and offsets() of a jagged one"
        )
    most = most or least
    if not least <= tensor.ndim <= most:
        accepted = f"{least}" if least == most else f"{least} to {most}"
        raise InvalidArgument(f"{name} has {tensor.ndim} axes; {accepted} are accepted")
