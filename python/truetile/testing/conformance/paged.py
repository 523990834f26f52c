"""Calling paged_attention, and holding it to the reference of packed attention."""

from collections.abc import Iterator
from typing import Any

from truetile.testing.conformance import calls, parts
from truetile.testing.conformance.accuracy import Expectation
from truetile.testing.conformance.algebra import same
from truetile.testing.conformance.outcome import Outcome
from truetile.testing.machine import Machine
from truetile.testing.paged_case import PagedCase


def compute(case: PagedCase, arguments: dict[str, Any]) -> dict[str, Any]:
    """The results as those of a packed batch, whatever the shape of q."""
    results = calls.forward(case, arguments)
    if case.ragged:
        return results
    return {
        "out": results["out"].reshape(case.queries, case.heads, case.value_dim),
        "lse": results["lse"].swapaxes(0, 1).reshape(case.heads, case.queries),
    }


def call(machine: Machine, case: PagedCase) -> None:
    compute(case, case.arguments(machine))


def judge(case: PagedCase, arguments: dict[str, Any], expectation: Expectation) -> Outcome:
    results, again = compute(case, arguments), compute(case, arguments)
    plan, errors = calls.plan(case, arguments), expectation.errors(results)
    repeatable = all(same(results[name], again[name]) for name in results)
    return Outcome.of(str(case), str(plan.kernel), errors, repeatable, tuple(plan.helpers))


def check(machine: Machine, case: PagedCase) -> Iterator[Outcome]:
    arguments = case.arguments(machine)
    yield judge(case, arguments, Expectation(case, parts.whole(case), case.unpaged(arguments)))
