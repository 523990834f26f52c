"""Checking and timing one case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import truetile as tt
from truetile._case import Case
from truetile._machine import Machine, as_torch
from truetile.bench.ceilings import Ceilings
from truetile.bench.peers import make_peer
from truetile.bench.timing import Work
from truetile.conformance.reference import Errors, measure_errors

CHECKED_ROWS = 96
PEER_AGREEMENT = 2e-2  # relative; it tells rounding from a different mask
# A matrix product does not quite reach the hardware's peak, and caches beat memory.
MOST_PLAUSIBLE_SHARE = 1.5


@dataclass(frozen=True)
class Result:
    case: str
    kernel: str
    error: float
    us: float
    tflops: float
    gbps: float
    share_of_ceiling: float
    peers_us: dict[str, float] = field(default_factory=dict)


def spot_check(case: Case, arguments: dict[str, Any]) -> Errors:
    """Compare rows from all along the first and last heads with float64; raise if they are off."""
    rows = np.unique(np.linspace(0, case.queries - 1, CHECKED_ROWS).astype(np.int64))
    heads = {(0, 0), (case.batch - 1, case.heads - 1)}
    result = tt.attention(**arguments, return_lse=True)
    errors = measure_errors(case, arguments, result, heads, rows)
    if not errors.acceptable:
        raise tt.Error(f"{case} gives a wrong result, so it is not timed: {errors}")
    return errors


def run_case(
    machine: Machine,
    case: Case,
    clock: Callable[[Work], float],
    ceilings: Ceilings,
    peers: Sequence[str],
) -> Result:
    cost = case.cost()
    if cost.flops == 0:
        raise tt.InvalidArgument(f"{case} has no visible pairs, so there is nothing to time")
    arguments = case.arguments(machine)
    errors = spot_check(case, arguments)
    ours = partial(tt.attention, **arguments)
    seconds = clock(ours)
    if machine.on_gpu and cost.flops > MOST_PLAUSIBLE_SHARE * ceilings.flops_per_second * seconds:
        raise tt.Error(f"{case} took {seconds:.3g} s, which is faster than the hardware")

    peers_us = {}
    for name in peers:
        if (peer := make_peer(name, case, arguments)) is None:
            continue
        expected = as_torch(ours()).float()
        if not (peer().float() - expected).norm() <= PEER_AGREEMENT * expected.norm():
            raise tt.Error(f"{name} and truetile disagree on {case}")
        peers_us[name] = clock(peer) * 1e6
    return Result(
        case=str(case),
        kernel=str(tt.explain(tt.attention, **arguments).kernel),
        error=errors.out,
        us=seconds * 1e6,
        tflops=cost.flops / seconds / 1e12,
        gbps=cost.bytes / seconds / 1e9,
        share_of_ceiling=ceilings.floor_seconds(cost.flops, cost.bytes) / seconds,
        peers_us=peers_us,
    )
