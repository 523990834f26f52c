"""The cases of append_kv, their reference and their check."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile import _core
from truetile.testing.conformance.algebra import as_bytes, cast, on_host, same
from truetile.testing.conformance.outcome import Outcome
from truetile.testing.conformance.quantize import differing_bytes
from truetile.testing.machine import Machine
from truetile.testing.paged_case import FP8, LAYOUTS, SCALE_KINDS, ScaleKind, cache_scales, lay_out

KERNEL = "append_kv"
PAGES = 30
CACHES = ("k_cache", "v_cache")


@dataclass(frozen=True)
class AppendCase:
    dtype: str
    fp8_scales: ScaleKind | None
    layout: str
    page_size: int
    kv_heads: int
    dims: tuple[int, int]

    def __str__(self) -> str:
        cache = f"fp8({self.fp8_scales})" if self.fp8_scales else self.dtype
        shape = "d{}/{} h{}".format(*self.dims, self.kv_heads)
        return f"append {self.dtype} {shape} to {cache} page{self.page_size} {self.layout}"

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Half the slots are written. Some values are beyond what an FP8 cache holds."""
        slots = np.random.default_rng(0).permutation(PAGES * self.page_size)[::2].astype(np.int32)
        slots[3::7] = -1
        k, v = (
            cast(5 * machine.randn((len(slots), self.kv_heads, dim), "float32", seed), self.dtype)
            for seed, dim in enumerate(self.dims)
        )
        shapes = ((PAGES, self.page_size, self.kv_heads, dim) for dim in self.dims)
        earlier = (machine.randn(shape, self.dtype, seed=2) for shape in shapes)
        stored = FP8 if self.fp8_scales else self.dtype
        caches = lay_out(self.layout, *(cast(values, stored) for values in earlier))
        return {
            "k": k,
            "v": v,
            **dict(zip(CACHES, caches, strict=True)),
            "slots": machine.place(slots),
            **cache_scales(self.fp8_scales, self.kv_heads, machine),
        }


def append_cases(dtypes: tuple[str, ...]) -> list[AppendCase]:
    shapes = cycle(((16, 8, (128, 128)), (1, 3, (192, 128)), (3, 1, (16, 80))))
    return [
        AppendCase(dtype, scales, layout, *next(shapes))
        for layout, dtype, scales in product(LAYOUTS, dtypes, (None, *SCALE_KINDS))
    ]


def call(machine: Machine, case: AppendCase) -> dict[str, Any]:
    """The bytes of both caches afterwards."""
    arguments = case.arguments(machine)
    tt.append_kv(**arguments)
    return {name: as_bytes(arguments[name]) for name in CACHES}


def _expected(case: AppendCase, arguments: dict[str, Any], name: str) -> NDArray[Any]:
    values, slots = on_host(cast(arguments[name], "float32")), on_host(arguments["slots"])
    if case.fp8_scales:
        scale, limit = arguments[f"{name}_scale"], float(ml_dtypes.finfo(FP8).max)
        divisor = np.float32(scale) if isinstance(scale, float) else on_host(scale)[:, None]
        values = (values / divisor).clip(-limit, limit)
    rows = as_bytes(cast(values, FP8 if case.fp8_scales else case.dtype))
    cache = on_host(as_bytes(arguments[f"{name}_cache"])).copy()
    cache[np.divmod(slots[slots >= 0], case.page_size)] = rows[slots >= 0]
    return cache


def check(machine: Machine, case: AppendCase) -> Iterator[Outcome]:
    before = case.arguments(machine)
    after, again = call(machine, case), call(machine, case)
    errors = {
        cache: differing_bytes(after[cache], _expected(case, before, name))
        for name, cache in zip("kv", CACHES, strict=True)
    }
    repeatable = all(same(after[name], again[name]) for name in CACHES)
    kernel = KERNEL if machine.on_gpu else _core.cpu_kernel()
    yield Outcome.of(str(case), kernel, errors, repeatable)
