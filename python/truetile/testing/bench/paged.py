"""Checking and timing cases of paged_attention and mla_decode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import truetile as tt
from truetile.testing.bench.ceilings import Ceilings
from truetile.testing.bench.peers import PEERS, make_peer
from truetile.testing.bench.rotation import time_rotating
from truetile.testing.bench.run import (
    Result,
    attention_result,
    flops_to_time,
    require_agreement,
    require_plausible,
)
from truetile.testing.bench.spot_check import require_right
from truetile.testing.bench.timing import Work
from truetile.testing.case import Case
from truetile.testing.conformance import paged, parts
from truetile.testing.conformance.accuracy import Expectation
from truetile.testing.machine import Machine, as_torch
from truetile.testing.mla_case import MlaCase
from truetile.testing.paged_case import PagedCase

UNPAGED_PEERS = ("cudnn", "sdpa")


def _as_dense(case: PagedCase) -> Case | None:
    """The same attention without pages, if its requests are alike and its cache is not FP8."""
    (queries, keys), *others = set(case.requests)
    if others or case.fp8_scales or not case.plain_scores:
        return None
    if isinstance(case, MlaCase):  # torch has no kernel for it, and would copy K for every head
        return None
    widths = case.heads, case.kv_heads, case.head_dim, case.value_dim
    causal = case.causal and queries > 1  # a lone query sees every key
    batch = len(case.requests)
    return Case(batch, queries, keys, *widths, case.dtype, causal, case.window, case.scale)


def _call_peer(name: str, case: Case, q: Any, keys_and_values: tuple[Any, Any]) -> Any:
    peer = PEERS[name](case, q, *keys_and_values)
    return peer and peer()


class PagedBench:
    def __init__(
        self,
        machine: Machine,
        clock: Callable[[Work], float],
        ceilings: Ceilings,
        peers: Sequence[str],
    ) -> None:
        self._machine, self._ceilings = machine, ceilings
        self._time = partial(time_rotating, machine, clock)
        self._peers = [name for name in peers if name in UNPAGED_PEERS]
        self._peer_seconds: dict[tuple[str, Case], float] = {}

    def run(self, case: PagedCase) -> Result:
        flops = flops_to_time(case)
        arguments = case.arguments(self._machine)
        results, unpaged = paged.compute(case, arguments), case.unpaged(arguments)
        errors = Expectation(case, parts.sample(case), unpaged).errors(results)
        require_right(case, errors)

        operation = getattr(tt, case.operation)

        def attend(caches: tuple[Any, ...]) -> Any:
            return operation(**arguments | dict(zip(case.caches, caches, strict=True)))

        seconds = self._time(attend, tuple(arguments[name] for name in case.caches))
        if self._machine.on_gpu:
            require_plausible(case, flops, seconds, self._ceilings)
        dense = _as_dense(case)
        peers_us = self._time_peers(dense, unpaged, results["out"]) if dense else {}
        error = errors["out"].found
        return attention_result(case, arguments, error, seconds, self._ceilings, peers_us)

    def _time_peers(self, case: Case, packed: dict[str, Any], out: Any) -> dict[str, float]:
        """Once for a shape, since they know nothing of its pages."""

        def batched(array: Any) -> Any:
            return array.reshape(case.batch, -1, *array.shape[1:])

        inputs = {name: batched(packed[name]) for name in "qkv"}
        peers_us = {}
        for name in self._peers:
            if (peer := make_peer(name, case, inputs)) is None:
                continue
            require_agreement(name, case, batched(out), peer())
            if (name, case) not in self._peer_seconds:
                q, k, v = map(as_torch, inputs.values())
                attend = partial(_call_peer, name, case, q)
                self._peer_seconds[name, case] = self._time(attend, (k, v))
            peers_us[name] = self._peer_seconds[name, case] * 1e6
        return peers_us
