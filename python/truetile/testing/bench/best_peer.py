"""The fastest peer of each case, among those of the same run and those recorded on an H100."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

from truetile.testing.bench import recorded
from truetile.testing.bench.block_scaled import PRODUCT_PEERS
from truetile.testing.bench.run import Result

BOUNDS = ("compute", "memory")
RIVALS_ON_H100 = ("cudnn", *PRODUCT_PEERS)  # of the peers that a run can time
PEER_NAMES = {
    "fa2": "FA2",
    "fa3": "FA3",
    "flashmla": "FlashMLA",
    "cudnn": "cuDNN",
    "flex": "FlexAttention",
    "sdpa": "SDPA",
    "bf16": "bfloat16 matmul",
    "fp8": "plain FP8",
}


def is_paged(result: Result) -> bool:
    return re.search(r" page\d", result.case) is not None


def bound_of(result: Result) -> str:
    """What would limit a perfect kernel on the card of the recorded times."""
    computing = result.tflops * 1e12 / recorded.FLOPS_PER_SECOND
    return "compute" if computing > result.gbps * 1e9 / recorded.BYTES_PER_SECOND else "memory"


def has_recorded_peer(result: Result) -> bool:
    """Whether its best peer's time comes from the separate run."""
    return result.best_peer is not None and result.best_peer not in result.peers_us


@dataclass(frozen=True)
class Correction:
    """How much longer cuDNN took in one run than it did on the card of the recorded times."""

    suites: list[str]  # those of the run
    factors: dict[str, float]  # by bound, where a case has both times
    cases: dict[str, int]  # how many each factor is the median of

    @classmethod
    def of(cls, suites: dict[str, list[Result]]) -> "Correction":
        ratios: dict[str, list[float]] = {}
        for result in (result for results in suites.values() for result in results):
            then = recorded.TIMES_US.get(result.case, {}).get("cudnn")
            if then and (now := result.peers_us.get("cudnn")):
                ratios.setdefault(bound_of(result), []).append(now / then)
        factors = {bound: statistics.median(found) for bound, found in ratios.items()}
        return cls(list(suites), factors, {bound: len(found) for bound, found in ratios.items()})

    def __str__(self) -> str:
        if not self.factors:
            return "not corrected for the card, since cuDNN was timed on no recorded case"
        return "corrected for the card by cuDNN's times: " + ", ".join(
            f"x{self.factors[bound]:.3f} where {bound}-bound (median of {self.cases[bound]})"
            if bound in self.factors
            else f"no correction where {bound}-bound (cuDNN was timed on no such case)"
            for bound in BOUNDS
        )


def _candidates(result: Result, correction: Correction | None) -> dict[str, float]:
    times = dict(result.peers_us)
    if correction is not None:
        factor = correction.factors.get(bound_of(result), 1)
        then = {peer: us * factor for peer, us in recorded.TIMES_US.get(result.case, {}).items()}
        times = then | {peer: us for peer, us in times.items() if peer in RIVALS_ON_H100}
    if is_paged(result):  # torch's kernels read the same keys without pages
        return {peer: us for peer, us in times.items() if peer in ("fa3", "flashmla")}
    return times


def with_best_peers(results: Iterable[Result], correction: Correction | None) -> list[Result]:
    """Without a correction, the recorded times do not apply."""

    def compared(result: Result) -> Result:
        if not (times := _candidates(result, correction)):
            return result
        peer, us = min(times.items(), key=lambda item: item[1])
        return replace(result, best_peer=peer, best_peer_us=us, speedup=us / result.us)

    return list(map(compared, results))
