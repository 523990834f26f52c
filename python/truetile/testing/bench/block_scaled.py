"""Checking and timing cases of scaled_mm and quantize."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import truetile as tt
from truetile import _core
from truetile._scaled_mm import operands
from truetile.testing.bench.ceilings import Ceilings
from truetile.testing.bench.rotation import time_rotating
from truetile.testing.bench.run import Result, require_plausible
from truetile.testing.bench.spot_check import require_right
from truetile.testing.bench.timing import Work
from truetile.testing.block_scaled_cases import ProductCase, QuantizeCase, stored_bytes
from truetile.testing.conformance.algebra import as_bytes, cast, largest, on_host
from truetile.testing.conformance.formats import linear_scales
from truetile.testing.conformance.product_accuracy import ExpectedProduct
from truetile.testing.conformance.quantize import differing_bytes, encode, kernels_of
from truetile.testing.machine import Machine, as_torch, find_torch

PRODUCT_PEERS = ("bf16", "fp8")
CHECKED_ROWS = 256
FP8_RATE = 2  # of the tensor cores, over that in 16 bits


def _row_step(rows: int) -> int:
    return rows // CHECKED_ROWS | 1  # odd, to visit every place in a tile


def _peer(name: str, a: Any, b: Any) -> tuple[Callable[[Any], Any], Any]:
    """A product of `a` with any weights, and `b` as such weights."""
    import torch

    if name == "bf16":
        return lambda weights: a @ weights.T, b
    a, b = (matrix.to(torch.float8_e4m3fn) for matrix in (a, b))
    one = torch.ones((), device=a.device)
    return lambda weights: torch._scaled_mm(a, weights.T, one, one, out_dtype=torch.bfloat16), b


class BlockScaledBench:
    def __init__(
        self,
        machine: Machine,
        clock: Callable[[Work], float],
        ceilings: Ceilings,
        peers: Sequence[str],
    ) -> None:
        self._machine, self._ceilings = machine, ceilings
        self._time = partial(time_rotating, machine, clock)
        self._peers = [name for name in peers if name in PRODUCT_PEERS and find_torch()]
        self._peers_us: dict[tuple[int, int, int], dict[str, float]] = {}

    def run_product(self, case: ProductCase) -> Result:
        arguments = case.arguments(self._machine)
        out = tt.scaled_mm(**arguments)
        expected = ExpectedProduct(arguments, _row_step(case.m))
        require_right(case, expected.errors(out))
        unrounded = tt.scaled_mm(**arguments | {"out_dtype": self._machine.dtype("float32")})
        error = expected.errors(unrounded)["relative"].found

        a, b = arguments["a"], arguments["b"]
        seconds = self._time(partial(tt.scaled_mm, a, fast=case.fast), b)
        cost = _core.scaled_mm_cost(*operands(a, b), out.dtype)
        as_16_bit_flops = cost.flops // (FP8_RATE if case.fast and self._machine.on_gpu else 1)
        if self._machine.on_gpu:
            require_plausible(case, as_16_bit_flops, seconds, self._ceilings)
        return Result(
            case=str(case),
            kernel=str(tt.explain(tt.scaled_mm, **arguments).kernel),
            error=error,
            us=seconds * 1e6,
            tflops=cost.flops / seconds / 1e12,
            gbps=cost.bytes / seconds / 1e9,
            share_of_ceiling=self._ceilings.floor_seconds(as_16_bit_flops, cost.bytes) / seconds,
            peers_us=self._time_peers(case.m, case.n, case.k),
        )

    def _time_peers(self, m: int, n: int, k: int) -> dict[str, float]:
        """Once for a shape, since they know nothing of its formats."""
        if (m, n, k) not in self._peers_us:
            found = self._peers_us[m, n, k] = {}
            for name in self._peers:
                a = self._machine.randn((m, k), "bfloat16", seed=0)
                b = self._machine.randn((n, k), "bfloat16", seed=1)
                multiply, weights = _peer(name, as_torch(a), as_torch(b))
                try:
                    multiply(weights)
                except (RuntimeError, ValueError):  # FP8 needs N to be a multiple of 16
                    continue
                found[name] = self._time(multiply, weights) * 1e6
        return self._peers_us[m, n, k]

    def run_quantize(self, case: QuantizeCase) -> Result:
        x = self._machine.randn(case.shape, case.dtype, seed=0)
        tensor, rows = case.quantize(x), slice(None, None, _row_step(len(x)))
        expected = encode(case, on_host(cast(x[rows], "float32")), largest(x))
        found = {"data": as_bytes(tensor.data), "scales": linear_scales(tensor)}
        require_right(
            case, {name: differing_bytes(found[name][rows], expected[name]) for name in found}
        )
        seconds = self._time(case.quantize, x, keep_results=True)
        rate = (x.nbytes + stored_bytes(tensor)) / seconds
        return Result(
            case=str(case),
            kernel=kernels_of(self._machine.on_gpu, case)[0],
            error=0,
            us=seconds * 1e6,
            tflops=0,
            gbps=rate / 1e9,
            share_of_ceiling=rate / self._ceilings.copy_bytes_per_second,
        )
