"""The block-scaled formats as their specifications state them: tables of every code's value."""

from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile.testing.arrays import arange, as_bytes, beside, cast, library_of

Table = NDArray[np.float64]
Codes = NDArray[np.uint8]

SWIZZLE_ROWS, SWIZZLE_BLOCKS = 128, 4


def _table(exponent_bits: int, mantissa_bits: int, last: tuple[float, ...] = ()) -> Table:
    """`last` are the values of the highest codes, which are not numbers."""
    codes = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = np.divmod(codes, 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    positive = np.ldexp((exponent > 0) + mantissa / 2**mantissa_bits, exponent.clip(min=1) - bias)
    positive[len(positive) - len(last) :] = last
    return np.concatenate([positive, -positive])


E4M3 = _table(4, 3, (nan,))
E5M2 = _table(5, 2, (inf, nan, nan, nan))
E2M1 = _table(2, 1)
E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), nan)


@dataclass(frozen=True)
class Format:
    elements: Table
    scales: Table | None  # None if they are float32
    block: int  # its columns, or 0 for a whole row
    block_rows: int = 1

    def block_columns(self, length: int) -> int:
        return self.block or max(length, 1)

    @property
    def packed(self) -> bool:
        """Whether a byte holds two elements."""
        return self.elements is E2M1


SPECIFICATIONS = {
    "mxfp8": Format(E4M3, E8M0, 32),
    "mxfp8_e5m2": Format(E5M2, E8M0, 32),
    "mxfp4": Format(E2M1, E8M0, 32),
    "nvfp4": Format(E2M1, E4M3, 16),
    "fp8_1x128": Format(E4M3, None, 128),
    "fp8_128x128": Format(E4M3, None, 128, 128),
    "fp8_rowwise": Format(E4M3, None, 0),
}
# Those whose scales are bytes, and those whose scales are floats.
FORMATS = tuple(name for name, each in SPECIFICATIONS.items() if each.scales is not None)
FLOAT_SCALED_FORMATS = tuple(name for name in SPECIFICATIONS if name not in FORMATS)
MX_FORMATS = tuple(name for name in FORMATS if SPECIFICATIONS[name].scales is E8M0)


def magnitudes(table: Table) -> Table:
    """The finite values of the codes without a sign, which rise with the code."""
    positive = table[: len(table) // 2]
    return positive[np.isfinite(positive)]


def nearest_codes(table: Table, values: NDArray[Any]) -> Codes:
    """Ties go to the even code, and what is too large to the largest."""
    steps = magnitudes(table)
    midpoints = (steps[:-1] + steps[1:]) / 2
    below, above = (np.searchsorted(midpoints, abs(values), side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below) + np.signbit(values) * (len(table) // 2)
    return np.asarray(codes, np.uint8)


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return rows + -rows % SWIZZLE_ROWS, blocks + -blocks % SWIZZLE_BLOCKS


def swizzled_offsets(rows: int, blocks: int, like: Any) -> Any:
    """Where the scale of each row and block lies among the swizzled scales of a matrix."""
    row, block = arange(rows, like)[:, None], arange(blocks, like)
    tile = row // 128 * (swizzled_shape(rows, blocks)[1] // 4) + block // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def swizzle(scales: Codes) -> Codes:
    """With zeros for padding."""
    *batch, rows, blocks = scales.shape
    padded = np.zeros((*batch, *swizzled_shape(rows, blocks)), np.uint8)
    padded.reshape(*batch, -1)[..., swizzled_offsets(rows, blocks, scales)] = scales
    return padded


def linear_scales(tensor: tt.BlockScaled) -> Any:
    """The bytes or floats of the scales as (..., rows, blocks), whatever their layout."""
    if tensor.format in FLOAT_SCALED_FORMATS:
        return _for_each_row(tensor.scales, tensor.shape, SPECIFICATIONS[tensor.format].block_rows)
    scales = as_bytes(tensor.scales)
    if not tensor.swizzled:
        return scales
    *batch, rows, length = tensor.shape
    blocks = -(-length // SPECIFICATIONS[tensor.format].block)
    flat = scales.reshape(*batch, scales.shape[-2] * scales.shape[-1])
    return flat[..., swizzled_offsets(rows, blocks, scales)]


def _for_each_row(scales: Any, shape: tuple[int, ...], block_rows: int) -> Any:
    return scales[..., arange(shape[-2], scales) // block_rows, :] if len(shape) > 1 else scales


def decode(tensor: Any, scale_dtype: str = "float64") -> Any:
    """The values of a quantised or plain tensor in float64, on its device.

    The product of a block's scale and the global scale is rounded to `scale_dtype`.
    """
    if not isinstance(tensor, tt.BlockScaled):
        return cast(tensor, "float64")
    specification = SPECIFICATIONS[tensor.format]
    codes = as_bytes(tensor.data)
    if specification.packed:
        codes = library_of(codes).stack([codes & 15, codes >> 4], -1)
    elements = _look_up(specification.elements, codes.reshape(tuple(tensor.shape)))
    scales, table = linear_scales(tensor), specification.scales
    scales = cast(scales, "float64") if table is None else _look_up(table, scales)
    if tensor.global_scale is not None:
        for_each_matrix = cast(tensor.global_scale, "float64").reshape(-1, *[1] * (scales.ndim - 1))
        scales = cast(scales * for_each_matrix, scale_dtype)
    length = tensor.shape[-1]
    return elements * scales[..., arange(length, codes) // specification.block_columns(length)]


def _look_up(table: Table, codes: Any) -> Any:
    return beside(table, codes)[cast(codes, "int64")]
