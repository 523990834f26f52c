"""Checking attention with masks and biases."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile.testing.accuracy import Outcome, describe
from truetile.testing.arrays import beside
from truetile.testing.attention import Case
from truetile.testing.machine import Machine

_DIMS = ((64, 64), (72, 128), (192, 128), (256, 256), (512, 512))
_WIDEST = 512  # has no dropout on a GPU, and only one kernel for each pass
_MOST_WIDE_KEYS = 1000
_BLOCK = 128


@dataclass(frozen=True)
class MaskedCase(Case):
    mask: tuple[int, ...] = ()  # its batch, heads and queries
    intervals: bool = False  # whether it is built from those, or from a tensor
    bias: tuple[int, ...] = ()  # its shape
    bias_dtype: str = "float32"
    relative_heads: int = 0
    reach: int = 33  # of the interval around each query

    def __str__(self) -> str:
        return describe(
            super().__str__(),
            f"{'intervals' if self.intervals else 'mask'}{self.mask}" if self.mask else "",
            f"bias{self.bias}" if self.bias else "",
            f"relative_bias({self.relative_heads})" if self.relative_heads else "",
        )

    def bounds(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Whole blocks for each tile, an interval around each query, and rows that see nothing."""
        batch, heads, queries = self.mask
        random = np.random.default_rng(0)
        tiles = random.integers(-1, self.keys // _BLOCK + 1, (batch, heads, queries, 2))
        blocks = tiles[:, :, np.arange(queries) // _BLOCK * _BLOCK] * _BLOCK
        near = np.arange(queries)[:, None] + random.integers(-40, 9, (batch, heads, queries, 1))
        starts = np.concatenate([blocks, near], -1)
        ends = starts + np.array([_BLOCK, 2 * _BLOCK, self.reach])
        ends[:, :, 5:_BLOCK:11] = 0
        return starts, ends

    def visible(self) -> NDArray[Any]:
        starts, ends = (side[..., None] for side in self.bounds())
        keys = np.arange(self.keys)
        return np.asarray(((starts <= keys) & (keys < ends)).any(-2))

    def arguments(self, machine: Machine) -> dict[str, Any]:
        arguments = super().arguments(machine)
        if self.intervals:
            starts, ends = map(machine.place, self.bounds())
            arguments["mask"] = tt.Mask.from_intervals(starts, ends, self.keys)
        elif self.mask:
            arguments["mask"] = tt.Mask.from_tensor(machine.place(self.visible()))
        if self.bias:
            arguments["bias"] = machine.randn(self.bias, self.bias_dtype, seed=5)
        if self.relative_heads:
            shape = (self.relative_heads, self.queries + self.keys - 1)
            arguments["relative_bias"] = machine.randn(shape, self.bias_dtype, seed=6)
        return arguments

    def plan(self, arguments: dict[str, Any], arch: str | None = None) -> tt.Plan:
        return super().plan(
            arguments | (self.wanted_biases(arguments) if self.backward else {}), arch
        )

    def as_inputs(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | ({"mask": beside(self.visible(), arguments["q"])} if self.mask else {})

    def builders(self) -> tuple[str, ...]:
        """The kernels that build its mask, which no plan names."""
        packer = "mask_intervals" if self.intervals else "mask_bits"
        return (packer, "mask_runs", "mask_tiles", "mask_slots") if self.mask else ()

    def check(self, machine: Machine) -> Iterable[Outcome]:
        builders = self.builders() if machine.on_gpu else ()
        return (replace(each, helpers=each.helpers + builders) for each in super().check(machine))


_BASE = MaskedCase(2, 331, 523, 4, 2, 64, 64, backward=True, deterministic=True)


def _cases() -> Iterator[MaskedCase]:
    yield replace(_BASE, batch=1, mask=(1, 4, 331), dlse=True)
    yield replace(_BASE, batch=1, heads=2, mask=(1, 1, 331), dropout=0.1)
    yield replace(
        _BASE, batch=1, keys=1700, heads=2, kv_heads=1, mask=(1, 2, 331), deterministic=False
    )
    yield replace(_BASE, heads=2, mask=(2, 1, 331), intervals=True, causal=True, sinks=True)
    small = replace(_BASE, queries=141, keys=190, heads=2, kv_heads=1)
    yield replace(small, bias=(2, 141, 190), relative_heads=2, softcap=20.0, alibi=True)
    yield replace(small, mask=(1, 1, 141), softcap=20.0, alibi=True)
    banded = replace(small, mask=(1, 1, 141), window=(75, 9))
    yield replace(banded, bias=(2, 1, 1, 190), relative_heads=1, dropout=0.2)
    yield replace(banded, bias=(2, 1, 1, 190), dropout=0.2)
    yield replace(banded, relative_heads=1, dropout=0.2)
    yield replace(small, keys=192, bias=(2, 141, 192), bias_dtype="bfloat16")
    yield replace(small, relative_heads=2, causal=True)
    long = replace(small, batch=1, keys=1600, deterministic=False)
    yield replace(long, mask=(1, 1, 1), reach=1600)
    yield replace(long, bias=(141, 1600))
    yield replace(long, relative_heads=2)


def _sharing_cases() -> Iterator[MaskedCase]:
    """Every other way in which scores share a bias."""
    small = replace(_BASE, queries=141, keys=70, dlse=True)
    for shape in ((2, 4, 141, 70), (141, 1), (2, 4, 1, 1)):
        yield replace(small, bias=shape, bias_dtype="bfloat16")
    yield replace(small, relative_heads=1, bias_dtype="float16", causal=True, scale=-0.2)


def cases(machine: Machine) -> Iterator[MaskedCase]:
    """Between them they reach every kernel."""
    for case, dtype, (head_dim, value_dim) in product(_cases(), machine.dtypes, _DIMS):
        if head_dim == _WIDEST and (case.dropout or case.keys > _MOST_WIDE_KEYS):
            continue
        for backward in (False, True):
            yield replace(
                case,
                dtype=dtype,
                backward=backward,
                dlse=case.dlse and backward,
                head_dim=head_dim,
                value_dim=value_dim,
            )
    yield from _sharing_cases()
