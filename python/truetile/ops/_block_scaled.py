"""The ops on block-scaled tensors.

Data and scales leave them as uint8, and should enter so: much of torch, inductor included, cannot
handle an op on the narrow dtypes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from truetile import _core
from truetile._block_scaled import PACKING, Parts, value_shape
from truetile._config import settings
from truetile.ops import _flops
from truetile.ops._operation import EAGER, Operation
from truetile.ops._parameters import Values

_SWIZZLE_ROWS, _SWIZZLE_BLOCKS = 128, 4


def _parts(prefix: str) -> str:
    return (
        f"Tensor {prefix}data, Tensor {prefix}scales, str {prefix}format, bool {prefix}swizzled, "
        f"Tensor? {prefix}global_scale"
    )


def _units(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


def _empty_scales(like: torch.Tensor, shape: Sequence[int], format: str, swizzled: bool) -> Any:
    sizes = [*shape[:-1], _units(shape[-1], PACKING[format][1])]
    if swizzled:
        sizes[-2] = _units(sizes[-2], _SWIZZLE_ROWS) * _SWIZZLE_ROWS
        sizes[-1] = _units(sizes[-1], _SWIZZLE_BLOCKS) * _SWIZZLE_BLOCKS
    return like.new_empty(sizes, dtype=torch.uint8)


def _quantize(arguments: Values) -> list[torch.Tensor]:
    x, format, rounding, swizzled = arguments
    parts = _core.quantize(EAGER, x, format, rounding, swizzled, settings.get())
    data, scales, _, _, global_scale = parts
    codes = [data.view(torch.uint8), scales.view(torch.uint8)]
    return codes if global_scale is None else [*codes, global_scale]


def _fake_quantize(arguments: Values) -> list[torch.Tensor]:
    x, format, _, swizzled = arguments
    data = x.new_empty((*x.shape[:-1], x.shape[-1] // PACKING[format][0]), dtype=torch.uint8)
    codes = [data, _empty_scales(x, x.shape, format, swizzled)]
    return [*codes, x.new_empty((), dtype=torch.float32)] if format == "nvfp4" else codes


def _fake_convert(parts: Parts) -> Any:
    data, _, format, swizzled, _ = parts
    return _empty_scales(data, value_shape(parts), format, not swizzled)


def _multiply(a: Values, b: Parts, options: Values, out: Values = (None,)) -> Any:
    left = a[:1] if a[1] is None else a
    return _core.scaled_mm(EAGER, left, b, options + out, settings.get())


def _multiply_into(*groups: Any) -> None:
    _multiply(*groups)


def _fake_product(a: Values, b: Parts, options: Values) -> Any:
    return a[0].new_empty((a[0].shape[0], b[0].shape[0]), dtype=options[2] or torch.bfloat16)


# A plain `a` has no scales, and its format is ignored.
_PRODUCT = (
    "Tensor a, Tensor? a_scales, str a_format, bool a_swizzled, Tensor? a_global_scale",
    _parts("b_"),
    "Tensor|float alpha, Tensor? bias, dtype out_dtype, bool fast",
)

quantize = Operation(
    "quantize",
    ("Tensor x, str format, str rounding, bool swizzled",),
    "Tensor[]",
    _quantize,
    _fake_quantize,
)
dequantize = Operation(
    "dequantize",
    (_parts(""), "dtype dtype"),
    "Tensor",
    lambda parts, dtype: _core.dequantize(EAGER, parts, dtype[0], settings.get()),
    lambda parts, dtype: parts[0].new_empty(value_shape(parts), dtype=dtype[0]),
)
convert_scales = Operation(
    "convert_scales",
    (_parts(""),),
    "Tensor",
    lambda parts: _core.convert_scales(EAGER, parts, settings.get()).view(torch.uint8),
    _fake_convert,
)
scaled_mm = Operation(
    "scaled_mm", _PRODUCT, "Tensor", _multiply, _fake_product, flops=_flops.scaled_mm
)
scaled_mm_out = Operation(
    "scaled_mm_out",
    (*_PRODUCT, "Tensor! out"),
    "()",
    _multiply_into,
    lambda *_: None,
    flops=_flops.scaled_mm,
)
