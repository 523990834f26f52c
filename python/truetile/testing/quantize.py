"""The cases of quantize, dequantize and the scale layouts, and their reference."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile import _core
from truetile.testing.accuracy import Outcome, describe, differing_bytes, require_right
from truetile.testing.arrays import DTYPES, as_bytes, cast, largest, on_host, parts_of, stored_bytes
from truetile.testing.formats import (
    E4M3,
    E8M0,
    FORMATS,
    SPECIFICATIONS,
    decode,
    linear_scales,
    magnitudes,
    nearest_codes,
    swizzle,
)
from truetile.testing.machine import Machine
from truetile.testing.timing import Bench, Result

# Whole tiles; batches of partial tiles; a partial block, in rows that are not aligned.
_SHAPES = ((256, 512), (2, 131, 160), (37, 70))

_KERNELS = {"bfloat16": "quantize_bf16", "float16": "quantize_fp16", "float32": "quantize_fp32"}
CONVERSIONS = ("convert_scales", "dequantize")
CHECKED_ROWS = 256


def row_step(rows: int) -> int:
    """Between the rows that are checked before a case is timed."""
    return rows // CHECKED_ROWS | 1  # odd, to visit every place in a tile


@dataclass(frozen=True)
class QuantizeCase:
    shape: tuple[int, ...]
    format: str
    dtype: str = "bfloat16"
    rounding: str = "rceil"
    swizzled: bool = False
    has_baseline = False

    def __str__(self) -> str:
        return describe(
            f"{'x'.join(map(str, self.shape))} {self.dtype} to {self.format}",
            "" if self.rounding == "rceil" else self.rounding,
            "swizzled" if self.swizzled else "",
        )

    def quantize(self, x: Any) -> tt.BlockScaled:
        return tt.quantize(x, self.format, rounding=self.rounding, swizzled=self.swizzled)

    def kernels(self, on_gpu: bool) -> tuple[str, ...]:
        """Those that quantise, the main one first. They have no alternatives, and so no plan."""
        if not on_gpu:
            return (_core.cpu_kernel(),)
        return (_KERNELS[self.dtype], *(["global_scale"] if self.format == "nvfp4" else []))

    def encode(self, x: NDArray[Any], largest: float) -> dict[str, NDArray[Any]]:
        """The data, linear scales and global scale of finite rows of a tensor.

        `largest` is the largest magnitude in the whole tensor.
        """
        specification = SPECIFICATIONS[self.format]
        *rows, length = x.shape
        padding = [(0, 0)] * len(rows) + [(0, -length % specification.block)]
        blocks = np.pad(x.astype(np.float32), padding).reshape(*rows, -1, specification.block)
        peaks, top = abs(blocks).max(-1), np.float32(magnitudes(specification.elements)[-1])
        parts = {}
        if self.format == "nvfp4":  # in float32 throughout: the order of operations decides ties
            overall = np.float32(largest) / (np.float32(448) * top)
            scales = nearest_codes(E4M3, (peaks / top / overall).clip(min=2**-6))
            factors = np.float32(1) / overall / E4M3[scales].astype(np.float32)
            parts["global_scale"] = np.array([overall])
        else:
            with np.errstate(divide="ignore"):
                exponents = np.log2(peaks.astype(np.float64) / top)
                if self.rounding == "floor":
                    exponents = np.floor(np.log2(peaks.astype(np.float64))) - np.floor(np.log2(top))
            scales = (np.ceil(exponents).clip(-127, 127) + 127).astype(np.uint8)
            factors = 1 / E8M0[scales]
        codes = nearest_codes(specification.elements, blocks * factors[..., None])
        codes = codes.reshape(*rows, -1)[..., :length]
        data = codes[..., ::2] | codes[..., 1::2] << 4 if specification.packed else codes
        return parts | {"data": data, "scales": scales}

    def _values(self) -> NDArray[Any]:
        """Magnitudes change along both axes, and some blocks are zero."""
        generator = np.random.default_rng(0)
        *rows, length = self.shape
        exponents = generator.integers(-8, 8, (*rows, length // 16 + 1)).repeat(16, -1)
        values = np.ldexp(generator.standard_normal(self.shape), exponents[..., :length])
        values[..., 3::7, :32] = 0
        return values.astype(np.float32).astype(DTYPES[self.dtype])

    def _compute(self, machine: Machine, x: Any) -> tuple[tt.BlockScaled, tt.BlockScaled, Any]:
        """The quantised tensor, the same in the other layout, and its values."""
        tensor = self.quantize(x)
        converted = tensor.to_linear() if self.swizzled else tensor.to_swizzled()
        return tensor, converted, tt.dequantize(tensor, machine.dtype(self.dtype))

    def call(self, machine: Machine) -> object:
        return self._compute(machine, machine.randn(self.shape, self.dtype, seed=0))

    def check(self, machine: Machine) -> list[Outcome]:
        x = self._values()
        results, again = (self._compute(machine, machine.place(x.copy())) for _ in range(2))
        repeatable = _bytes_of(results) == _bytes_of(again)
        tensor, converted, values = results

        expected = self.encode(x, float(abs(x).max()))
        decoded = on_host(decode(tensor, "float32")).astype(np.float32).astype(x.dtype)
        layouts = [expected["scales"], swizzle(expected["scales"])]
        expected["scales"], other_layout = reversed(layouts) if self.swizzled else layouts
        errors = {name: differing_bytes(getattr(tensor, name), expected[name]) for name in expected}
        errors["other_layout"] = differing_bytes(converted.scales, other_layout)
        errors["dequantized"] = differing_bytes(values, decoded)
        kernels = self.kernels(machine.on_gpu) + (CONVERSIONS if machine.on_gpu else ())
        return [Outcome.of(self, kernels, errors, repeatable)]

    def measure(self, bench: Bench) -> Result:
        x = bench.machine.randn(self.shape, self.dtype, seed=0)
        tensor, rows = self.quantize(x), slice(None, None, row_step(len(x)))
        expected = self.encode(on_host(cast(x[rows], "float32")), largest(x))
        found = {"data": as_bytes(tensor.data), "scales": linear_scales(tensor)}
        require_right(
            self, {name: differing_bytes(found[name][rows], expected[name]) for name in found}
        )
        seconds = bench.time_rotating(self.quantize, x, keep_results=True)
        rate = (x.nbytes + stored_bytes(tensor)) / seconds
        return Result(
            case=str(self),
            kernel=self.kernels(bench.machine.on_gpu)[0],
            error=0,
            us=seconds * 1e6,
            tflops=0,
            gbps=rate / 1e9,
            share_of_ceiling=rate / bench.ceilings.copy_bytes_per_second,
        )


def _bytes_of(results: tuple[Any, ...]) -> list[bytes]:
    return [on_host(as_bytes(part)).tobytes() for each in results for part in parts_of(each)]


def cases(machine: Machine) -> list[QuantizeCase]:
    return [
        QuantizeCase(shape, format, dtype, rounding, swizzled)
        for shape, swizzled, dtype, format in product(_SHAPES, (False, True), DTYPES, FORMATS)
        for rounding in (("rceil",) if format == "nvfp4" else ("rceil", "floor"))
    ]
