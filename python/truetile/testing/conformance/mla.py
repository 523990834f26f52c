"""Calling mla_decode, and holding it to the reference of packed attention."""

from collections.abc import Iterator

import truetile as tt
from truetile.testing.conformance import paged, parts
from truetile.testing.conformance.accuracy import Expectation, one_rounding
from truetile.testing.conformance.algebra import largest
from truetile.testing.conformance.outcome import Outcome
from truetile.testing.machine import Machine
from truetile.testing.mla_case import MlaCase


def call(machine: Machine, case: MlaCase) -> None:
    for two_cta in machine.cluster_settings:
        with tt.config(two_cta=two_cta):
            paged.call(machine, case)


def check(machine: Machine, case: MlaCase) -> Iterator[Outcome]:
    arguments = case.arguments(machine)
    unpaged = case.unpaged(arguments)
    expectation = Expectation(case, parts.whole(case), unpaged)
    if case.query_gain > 1:
        # Plain attention rounds large scores so badly that twice its error would pass anything.
        # With float32 scores, only the weights and the output are rounded.
        expectation.tighten("out", 2 * one_rounding(largest(unpaged["v"]), case.dtype))
    outcomes = []
    for two_cta in machine.cluster_settings:
        with tt.config(two_cta=two_cta):
            outcome = paged.judge(case, arguments, expectation)
        if outcome not in outcomes:  # most cases have one kernel under both settings
            outcomes.append(outcome)
    yield from outcomes
