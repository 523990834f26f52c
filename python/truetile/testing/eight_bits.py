"""The cases of attention in 8 bits. The reference of e4m3 inputs gets the values that they hold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from truetile.testing.accuracy import describe, lse_limit, one_rounding
from truetile.testing.arrays import FP8, cast, largest, library_of
from truetile.testing.attention import Case
from truetile.testing.machine import Machine
from truetile.testing.paged import SCALE_KINDS, PagedCase, ScaleKind, cache_scales, per_row
from truetile.testing.timing import Cost

# Hopper's tensor cores keep about 13 bits as they add e4m3 products.
E4M3_LSE_TOLERANCE = 2**-10
# Of the largest output, and of the largest LSE.
FAST_TOLERANCE, FAST_LSE_TOLERANCE = 2**-4, 2**-6

DENSE_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))
PAGED_DIMS = ((64, 64), (128, 128), (256, 256))
OTHER_DIMS = ((16, 16), (96, 80), (208, 240), (512, 512))


def _by_kv_head(rows: Any, kv_heads: int) -> Any:
    return cast(rows, "float32").reshape(*rows.shape[:-2], kv_heads, -1)


@dataclass(frozen=True)
class EightBits(Case):
    """What the cases share. Their output has the case's dtype."""

    @property
    def has_baseline(self) -> bool:
        return True

    @property
    def plain_scores(self) -> bool:
        return False  # no peer that is timed here takes them

    def _quantized(self, machine: Machine, arguments: dict[str, Any], names: str) -> dict[str, Any]:
        found = {}
        for name in names:
            scaled = _by_kv_head(arguments[name], self.kv_heads) / per_row(
                arguments[f"{name}_scale"]
            )
            found[name] = cast(scaled, FP8).reshape(arguments[name].shape)
        if self.dtype != "bfloat16":
            found["out"] = machine.randn((*found["q"].shape[:-1], self.value_dim), self.dtype, 0)
        return arguments | found

    def _dequantized(self, arguments: dict[str, Any], names: str) -> dict[str, Any]:
        found = {}
        for name in names:
            values = _by_kv_head(arguments[name], self.kv_heads) * per_row(
                arguments[f"{name}_scale"]
            )
            found[name] = values.reshape(arguments[name].shape)
        return arguments | found

    def compute(self, arguments: dict[str, Any], arriving: Any = None) -> dict[str, Any]:
        if "out" in arguments:  # so that two runs can differ
            arguments = arguments | {
                "out": library_of(arguments["out"]).empty_like(arguments["out"])
            }
        return super().compute(arguments, {})

    def limit(self, name: str, plain: Any, exact: Any) -> float:
        """The LSE is summed from a P that has been rounded."""
        if name == "lse":
            return lse_limit(exact, E4M3_LSE_TOLERANCE) + one_rounding(1, self.dtype)
        return super().limit(name, plain, exact)


@dataclass(frozen=True)
class E4m3Case(EightBits):
    scales: ScaleKind = "float"

    def _describe_batch(self) -> str:
        return describe(super()._describe_batch(), f"e4m3({self.scales})")

    def cost(self) -> Cost:
        cost = super().cost()
        out = (
            self.batch * self.queries * self.heads * self.value_dim * np.dtype(self.dtype).itemsize
        )
        return Cost(cost.flops, out + max(cost.bytes - out, 0) // np.dtype(self.dtype).itemsize)

    def arguments(self, machine: Machine) -> dict[str, Any]:
        scales = cache_scales(self.scales, self.kv_heads, machine)
        arguments = super().arguments(machine) | scales | {"q_scale": scales["v_scale"]}
        return self._quantized(machine, arguments, "qkv")

    def as_inputs(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._dequantized(arguments, "qkv")


@dataclass(frozen=True)
class E4m3PagedCase(EightBits, PagedCase):
    fp8_scales: ScaleKind | None = "float"

    def _describe_batch(self) -> str:
        return describe(super()._describe_batch(), "e4m3 queries")

    def arguments(self, machine: Machine) -> dict[str, Any]:
        arguments = super().arguments(machine)
        return self._quantized(machine, arguments | {"q_scale": arguments["v_scale"]}, "q")

    def unpaged(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().unpaged(self._dequantized(arguments, "q"))


@dataclass(frozen=True)
class FastCase(EightBits):
    def _describe_batch(self) -> str:
        return describe(super()._describe_batch(), "fast")

    def arguments(self, machine: Machine) -> dict[str, Any]:
        return super().arguments(machine) | {"fast": True}

    def limit(self, name: str, plain: Any, exact: Any) -> float:
        return largest(exact) * (FAST_TOLERANCE if name == "out" else FAST_LSE_TOLERANCE)


_DENSE = E4m3Case(2, 331, 523, 8, 2, 128, 128)
_PAGED = E4m3PagedCase(1, 0, 0, 8, 2, 128, 128)


def _dense_cases() -> Iterator[Case]:
    yield _DENSE
    yield replace(_DENSE, causal=True, softcap=3.0, scales="heads", sinks=True)
    yield replace(_DENSE, batch=1, queries=523, keys=331, window=(230, 17), scales="tensor")
    yield replace(_DENSE, causal=True, scales="heads").pack(
        (1, 0, 430, 364, 7), (3, 9, 477, 0, 7), margin=3
    )


def _three_consumer_cases() -> Iterator[Case]:
    """Tiles of 128 rows would need a second wave on an H100."""
    many = replace(_DENSE, batch=7, keys=911)
    yield replace(many, causal=True, scales="heads", sinks=True)
    yield replace(many, window=(800, 17)).pack((331, 0, 1, *[370] * 5), (911, 9, 0, *[800] * 5))


def _paged_cases() -> Iterator[Case]:
    mixed = _PAGED.serve([(70, 401), (1, 1500), (45, 45), (0, 0), (4, 257)], margin=3)
    yield replace(mixed, fp8_scales="heads", sinks=True)
    yield replace(mixed, page_size=3, softcap=20.0, alibi=True)


def _other_cases() -> Iterator[Case]:
    """These run on the paged kernels."""
    yield replace(_DENSE, queries=3, keys=1901, causal=True, scales="heads")
    yield replace(_DENSE, alibi=True, causal=True)
    yield replace(_DENSE, scale=-0.2).pack((1, 0, 130), (3, 9, 77), margin=3)
    yield replace(_PAGED, causal=False, masked=True).serve([(5, 1027), (5, 5)])
    for kind in SCALE_KINDS:
        yield replace(_PAGED, ragged=False, fp8_scales=kind).serve([(1, 130), (1, 1), (1, 0)])


def cases(machine: Machine) -> Iterator[Case]:
    """Between them they reach every kernel."""
    length = 3100 if machine.on_gpu else 50
    fast = FastCase(1, length, length + 50, 2, 1, 128, 128, sinks=True)
    for bases, dims in (
        (_dense_cases(), DENSE_DIMS),
        (_three_consumer_cases(), DENSE_DIMS[:2]),
        (_paged_cases(), PAGED_DIMS),
        ([_DENSE, next(_paged_cases())], OTHER_DIMS),
        (_other_cases(), PAGED_DIMS[:2]),
        ([fast], ((128, 128), (104, 72), (256, 256))),
    ):
        for case, dtype, (head_dim, value_dim) in product(bases, machine.dtypes[:2], dims):
            yield replace(case, dtype=dtype, head_dim=head_dim, value_dim=value_dim)
