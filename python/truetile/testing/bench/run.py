"""Checking and timing cases."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import truetile as tt
from truetile.testing.bench.ceilings import Ceilings
from truetile.testing.bench.peers import PEERS, make_peer
from truetile.testing.bench.spot_check import spot_check
from truetile.testing.bench.suites import AnyCase
from truetile.testing.bench.timing import Work
from truetile.testing.bench.work import our_work
from truetile.testing.case import Case
from truetile.testing.conformance import calls
from truetile.testing.machine import Machine, as_torch
from truetile.testing.paged_case import PagedCase

PEER_AGREEMENT = 2e-2  # relative; it tells rounding from a different mask
# A matrix product does not quite reach the hardware's peak, and caches beat memory.
MOST_PLAUSIBLE_SHARE = 1.5


@dataclass(frozen=True)
class Result:
    case: str
    kernel: str
    # Attention: the largest in the output, or for backward in dq, dk and dv.
    # scaled_mm: the relative error of a float32 output.
    error: float
    us: float
    tflops: float
    gbps: float
    share_of_ceiling: float
    peers_us: dict[str, float] = field(default_factory=dict)
    baseline: str | None = None
    share_of_baseline: float | None = None  # of its TFLOP/s
    best_peer: str | None = None
    best_peer_us: float | None = None  # corrected for the card, if it is a recorded time
    speedup: float | None = None  # over the best peer


def require_agreement(peer: str, case: Case, ours: Any, theirs: Any) -> None:
    if not isinstance(ours, tuple):
        ours, theirs = (ours,), (theirs,)
    # Against the largest result, because dq and dk may be nothing but rounding noise around 0.
    expected = [as_torch(result).float() for result in ours]
    limit = PEER_AGREEMENT * max(result.norm() for result in expected)
    if not all((a.float() - b).norm() <= limit for a, b in zip(theirs, expected, strict=True)):
        raise tt.Error(f"{peer} and truetile disagree on {case}")


def require_plausible(case: object, flops: int, seconds: float, ceilings: Ceilings) -> None:
    if flops > MOST_PLAUSIBLE_SHARE * ceilings.flops_per_second * seconds:
        raise tt.Error(f"{case} took {seconds:.3g} s, which is faster than the hardware")


def attention_result(
    case: Case,
    arguments: dict[str, Any],
    error: float,
    seconds: float,
    ceilings: Ceilings,
    peers_us: dict[str, float],
) -> Result:
    cost = case.cost()
    return Result(
        case=str(case),
        kernel=str(calls.plan(case, arguments).kernel),
        error=error,
        us=seconds * 1e6,
        tflops=cost.flops / seconds / 1e12,
        gbps=cost.bytes / seconds / 1e9,
        share_of_ceiling=ceilings.floor_seconds(cost.flops, cost.bytes) / seconds,
        peers_us=peers_us,
    )


def flops_to_time(case: Case) -> int:
    if (flops := case.cost().flops) == 0:
        raise tt.InvalidArgument(f"{case} has no visible pairs, so there is nothing to time")
    return flops


def run_case(
    machine: Machine,
    case: Case,
    clock: Callable[[Work], float],
    ceilings: Ceilings,
    peers: Sequence[str],
) -> Result:
    flops = flops_to_time(case)
    arguments, arriving = case.arguments(machine), case.arriving_gradients(machine)
    errors = spot_check(case, arguments, arriving)
    ours = our_work(case, arguments, arriving)
    seconds = clock(ours)
    if machine.on_gpu:
        require_plausible(case, flops, seconds, ceilings)

    peers_us = {}
    for name in filter(PEERS.__contains__, peers):
        if (peer := make_peer(name, case, arguments | arriving)) is None:
            continue
        require_agreement(name, case, ours(), peer())
        peers_us[name] = clock(peer) * 1e6
    error = max(errors[name].found for name in (("dq", "dk", "dv") if case.backward else ("out",)))
    return attention_result(case, arguments, error, seconds, ceilings, peers_us)


def _has_baseline(case: AnyCase) -> bool:
    if isinstance(case, PagedCase):
        return case.fp8_scales is not None
    return isinstance(case, Case) and (case.packed or case.deterministic or case.dropout > 0)


def run_suite(cases: Iterable[AnyCase], run: Callable[[AnyCase], Result]) -> Iterator[Result]:
    """The baseline of a packed, deterministic, dropout or FP8 case is the last plain one."""
    baseline = None
    for case in cases:
        result = run(case)
        if not _has_baseline(case):
            baseline = result
        elif baseline is not None:
            share = result.tflops / baseline.tflops
            result = replace(result, baseline=baseline.case, share_of_baseline=share)
        yield result
