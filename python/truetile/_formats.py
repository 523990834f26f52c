"""The block-scaled formats, and the arrays that hold a tensor in one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from truetile import _core

# The values in a byte and in a block.
PACKING = {"mxfp8": (1, 32), "mxfp8_e5m2": (1, 32), "mxfp4": (2, 32), "nvfp4": (2, 16)}
OWN_DTYPES = {format: _core.own_dtypes(format) for format in PACKING}  # of data and scales


class Parts(NamedTuple):
    """The arguments of BlockScaled, which is how _core takes one."""

    data: Any
    scales: Any
    format: str
    swizzled: bool
    global_scale: Any


def value_shape(parts: Parts) -> tuple[int, ...]:
    """The shape of the values, unchecked, and for symbolic sizes too."""
    data, scales, format, swizzled, _ = parts
    shape, per_byte = data.shape, PACKING[format][0]
    if not swizzled and data.ndim > scales.ndim:  # split into blocks
        return (*shape[:-2], shape[-2] * shape[-1] * per_byte)
    return (*shape[:-1], shape[-1] * per_byte)


def scales_shape(shape: Sequence[int], format: str, swizzled: bool) -> tuple[int, ...]:
    """For values of this shape. Swizzled scales fill tiles of 128 rows and 4 blocks."""
    blocks = _units(shape[-1], PACKING[format][1])
    if swizzled:
        return (*shape[:-2], _units(shape[-2], 128) * 128, _units(blocks, 4) * 4)
    return (*shape[:-1], blocks)


def _units(size: int, unit: int) -> int:
    return (size + unit - 1) // unit
