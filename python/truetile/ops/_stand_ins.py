"""The functions of _core, by way of the registered ops. This is the code that torch traces.

They check only what the shapes of their results depend on. The ops read the settings when they run.
"""

import sys
from typing import Any

import torch

from truetile import _block_scaled
from truetile._arrays import Kind, TorchKind
from truetile._autograd import require_differentiable
from truetile._block_scaled import OWN_DTYPES, PACKING, Parts
from truetile._values import to_flag
from truetile.errors import InvalidArgument
from truetile.ops import _attention as attention_ops
from truetile.ops import _block_scaled as block_scaled_ops
from truetile.ops import _serving as serving_ops
from truetile.ops._operation import is_dtensor
from truetile.ops._parameters import Values

KIND = TorchKind(torch)
KIND.is_traced = True
KIND.core = KIND.autograd = sys.modules[__name__]
KIND.settings = lambda: None


def attention(
    kind: Kind, tensors: Values, packing: Values, options: Values, return_lse: Any, _: None
) -> Any:
    if kind.wants_gradient(tensors):
        require_differentiable(tensors)
    for index, name in enumerate("qkv"):
        _require_axes(name, tensors[index], 3 if packing else 4)
    ops = _passes(packing).forward
    if not is_dtensor(tensors[0]):
        return _attend(ops, return_lse, tensors, packing, options)
    from truetile.ops import _sharded

    wants_lse = to_flag("return_lse", return_lse)
    results = _sharded.attention(ops, tensors, packing, options)
    return results if wants_lse else results[0]


def attention_with_residual(
    kind: Kind, tensors: Values, packing: Values, options: Values, _: None
) -> Any:
    return _passes(packing).with_residual.call(tensors, packing, options)


def attention_backward(
    kind: Kind, tensors: Values, packing: Values, options: Values, results: Values, _: None
) -> Values:
    passes = _passes(packing)
    op = passes.backward if results[-1] is None else passes.backward_with_residual
    dq, dk, dv, *dsinks = op.call(tensors, packing, options, results)
    return dq, dk, dv, None if tensors[3] is None else dsinks[0]


def merge_attention(kind: Kind, outs: Values, lses: Values) -> Any:
    if not is_dtensor(outs[0]):
        return attention_ops.merge.call((outs, lses))
    from truetile.ops import _sharded

    _require_axes("outs[0]", outs[0], 3, 4)
    return _sharded.merge_attention(outs, lses)


def merge_attention_backward(
    kind: Kind, outs: Values, lses: Values, dout: Any, dlse: Any
) -> Values:
    return tuple(attention_ops.merge_backward.call((outs, lses), (dout, dlse)))


def paged_attention(
    kind: Kind,
    tensors: Values,
    cache: Values,
    requests: Values,
    options: Values,
    return_lse: Any,
    _: None,
) -> Any:
    _require_paged_axes(tensors, cache, requests)
    return _attend(serving_ops.paged, return_lse, tensors, cache, requests, options)


def kvcache_attention(
    kind: Kind,
    tensors: Values,
    cache: Values,
    requests: Values,
    new: Values,
    rotary: Values,
    options: Values,
    return_lse: Any,
    _: None,
) -> Any:
    _require_paged_axes(tensors, cache, requests)
    ops = serving_ops.kvcache_reading if new[0] is None else serving_ops.kvcache_appending
    return _attend(ops, return_lse, tensors, cache, requests, new, rotary, options)


def append_kv(kind: Kind, k: Any, v: Any, cache: Values, slots: Any, _: None) -> None:
    serving_ops.append.call((k, v), cache, (slots,))


def mla_decode(kind: Kind, tensors: Values, options: Values, return_lse: Any, _: None) -> Any:
    _require_axes("q_nope", tensors[0], 3, 4)
    return _attend(serving_ops.mla, return_lse, tensors, options)


def value_shape(kind: Kind, parts: Parts) -> tuple[int, ...]:
    data, scales, format, swizzled, _ = parts
    _require_format(format)
    _require_axes("data", data, 2 if swizzled else 1, 8)
    _require_axes("scales", scales, max(data.ndim - 1, 1), data.ndim)
    return _block_scaled.value_shape(parts)


def quantize(kind: Kind, x: Any, format: str, rounding: str, swizzled: Any, _: None) -> Parts:
    _require_format(format)
    swizzled = to_flag("swizzled", swizzled)
    _require_axes("x", x, 2 if swizzled else 1, 8)
    data, scales, *global_scale = block_scaled_ops.quantize.call((x, format, rounding, swizzled))
    return data, scales, format, swizzled, global_scale[0] if global_scale else None


def dequantize(kind: Kind, parts: Parts, dtype: Any, _: None) -> Any:
    if dtype is None:
        raise InvalidArgument("dtype is None; float16, bfloat16 and float32 are accepted")
    return block_scaled_ops.dequantize.call(_as_bytes(parts), (dtype,))


def convert_scales(kind: Kind, parts: Parts, _: None) -> Any:
    if len(_block_scaled.value_shape(parts)) == 1:
        raise InvalidArgument(
            "data has 1 axis; swizzled scales need rows, so 2 or more are accepted"
        )
    return block_scaled_ops.convert_scales.call(_as_bytes(parts)).view(parts[1].dtype)


def scaled_mm(kind: Kind, a: Any, b: Parts, options: Values, _: None) -> Any:
    _require_axes("a", a[0], 2, 2 if len(a) == 1 else 3)  # a third splits rows into blocks
    _require_axes("b", b[0], 2, 3)
    left = (a[0], None, "", False, None) if len(a) == 1 else _as_bytes(a)
    groups, out = (left, _as_bytes(b), options[:-1]), options[-1]
    if out is None:
        return block_scaled_ops.scaled_mm.call(*groups)
    block_scaled_ops.scaled_mm_out.call(*groups, (out,))
    return out


def _passes(packing: Values) -> attention_ops.Passes:
    return attention_ops.varlen if packing else attention_ops.dense


def _attend(ops: Any, return_lse: Any, tensors: Values, *others: Values) -> Any:
    """`tensors` ends with out."""
    wants_lse = to_flag("return_lse", return_lse)
    results = ops.call(tensors[-1], tensors[:-1], *others)
    return results if wants_lse else results[0]


def _as_bytes(parts: Parts) -> Values:
    """A wrong dtype stays, for _core to refuse."""
    data_dtype, scales_dtype = OWN_DTYPES[parts[2]]
    return (_bytes_of(parts[0], data_dtype), _bytes_of(parts[1], scales_dtype), *parts[2:])


def _bytes_of(codes: Any, own_dtype: str) -> Any:
    is_narrow = codes.dtype != torch.uint8 and codes.dtype == KIND.dtype(own_dtype)
    return codes.view(torch.uint8) if is_narrow else codes


def _require_format(format: Any) -> None:
    if not isinstance(format, str) or format not in PACKING:
        raise InvalidArgument(f"format is {format!r}; {', '.join(PACKING)} are accepted")


def _require_paged_axes(tensors: Values, cache: Values, requests: Values) -> None:
    """`requests` ends with cu_seqlens_q."""
    _require_axes("q", tensors[0], 4 if requests[-1] is None else 3)
    _require_axes("k_cache", cache[0], 4)
    _require_axes("v_cache", cache[1], 4)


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
