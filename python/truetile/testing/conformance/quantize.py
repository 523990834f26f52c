"""The cases of quantize, dequantize and the scale layouts, their reference and their check."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile import _core
from truetile.testing.block_scaled_cases import FORMATS, QuantizeCase, parts_of
from truetile.testing.conformance import formats
from truetile.testing.conformance.accuracy import Error
from truetile.testing.conformance.algebra import as_bytes, on_host
from truetile.testing.conformance.outcome import Outcome
from truetile.testing.machine import DTYPES, Machine

# Whole tiles; batches of partial tiles; a partial block, in rows that are not aligned.
_SHAPES = ((256, 512), (2, 131, 160), (37, 70))

_KERNELS = {"bfloat16": "quantize_bf16", "float16": "quantize_fp16", "float32": "quantize_fp32"}
CONVERSIONS = ("convert_scales", "dequantize")


def quantize_cases() -> list[QuantizeCase]:
    return [
        QuantizeCase(shape, format, dtype, rounding, swizzled)
        for shape, swizzled, dtype, format in product(_SHAPES, (False, True), DTYPES, FORMATS)
        for rounding in (("rceil",) if format == "nvfp4" else ("rceil", "floor"))
    ]


def kernels_of(on_gpu: bool, case: QuantizeCase) -> tuple[str, ...]:
    """Those that quantise, the main one first. They have no alternatives, and so no plan."""
    if not on_gpu:
        return (_core.cpu_kernel(),)
    return (_KERNELS[case.dtype], *(["global_scale"] if case.format == "nvfp4" else []))


def encode(case: QuantizeCase, x: NDArray[Any], largest: float) -> dict[str, NDArray[Any]]:
    """The data, linear scales and global scale of finite rows of a tensor.

    `largest` is the largest magnitude in the whole tensor.
    """
    specification = formats.SPECIFICATIONS[case.format]
    *rows, length = x.shape
    padding = [(0, 0)] * len(rows) + [(0, -length % specification.block)]
    blocks = np.pad(x.astype(np.float32), padding).reshape(*rows, -1, specification.block)
    peaks, top = abs(blocks).max(-1), np.float32(formats.magnitudes(specification.elements)[-1])
    parts = {}
    if case.format == "nvfp4":  # in float32 throughout: the order of operations decides ties
        overall = np.float32(largest) / (np.float32(448) * top)
        scales = formats.nearest_codes(formats.E4M3, (peaks / top / overall).clip(min=2**-6))
        factors = np.float32(1) / overall / formats.E4M3[scales].astype(np.float32)
        parts["global_scale"] = np.array([overall])
    else:
        with np.errstate(divide="ignore"):
            exponents = np.log2(peaks.astype(np.float64) / top)
            if case.rounding == "floor":
                exponents = np.floor(np.log2(peaks.astype(np.float64))) - np.floor(np.log2(top))
        scales = (np.ceil(exponents).clip(-127, 127) + 127).astype(np.uint8)
        factors = 1 / formats.E8M0[scales]
    codes = formats.nearest_codes(specification.elements, blocks * factors[..., None])
    codes = codes.reshape(*rows, -1)[..., :length]
    data = codes[..., ::2] | codes[..., 1::2] << 4 if specification.packed else codes
    return parts | {"data": data, "scales": scales}


def differing_bytes(actual: Any, expected: NDArray[Any]) -> Error:
    ours, wanted = on_host(as_bytes(actual.reshape(-1))), as_bytes(expected.reshape(-1))
    return Error(int((ours != wanted).sum()) if ours.shape == wanted.shape else wanted.size, 0)


def _values(case: QuantizeCase) -> NDArray[Any]:
    """Magnitudes change along both axes, and some blocks are zero."""
    generator = np.random.default_rng(0)
    *rows, length = case.shape
    exponents = generator.integers(-8, 8, (*rows, length // 16 + 1)).repeat(16, -1)[..., :length]
    values = np.ldexp(generator.standard_normal(case.shape), exponents)
    values[..., 3::7, :32] = 0
    return values.astype(np.float32).astype(DTYPES[case.dtype])


def compute(machine: Machine, case: QuantizeCase) -> tuple[tt.BlockScaled, tt.BlockScaled, Any]:
    """The quantised tensor, the same in the other layout, and its values."""
    tensor = case.quantize(machine.place(_values(case)))
    converted = tensor.to_linear() if case.swizzled else tensor.to_swizzled()
    return tensor, converted, tt.dequantize(tensor, machine.dtype(case.dtype))


def _bytes_of(results: tuple[Any, ...]) -> list[bytes]:
    return [on_host(as_bytes(part)).tobytes() for each in results for part in parts_of(each)]


def check(machine: Machine, case: QuantizeCase) -> Iterator[Outcome]:
    results, again = compute(machine, case), compute(machine, case)
    repeatable = _bytes_of(results) == _bytes_of(again)
    tensor, converted, values = results

    x = _values(case)
    expected = encode(case, x, float(abs(x).max()))
    decoded = on_host(formats.decode(tensor, "float32")).astype(np.float32).astype(x.dtype)
    layouts = [expected["scales"], formats.swizzle(expected["scales"])]
    expected["scales"], other_layout = reversed(layouts) if case.swizzled else layouts
    errors = {name: differing_bytes(getattr(tensor, name), expected[name]) for name in expected}
    errors["other_layout"] = differing_bytes(converted.scales, other_layout)
    errors["dequantized"] = differing_bytes(values, decoded)
    kernel, *helpers = kernels_of(machine.on_gpu, case)
    helpers += CONVERSIONS if machine.on_gpu else ()
    yield Outcome.of(str(case), kernel, errors, repeatable, tuple(helpers))
