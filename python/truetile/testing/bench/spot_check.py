"""A check against float64 that is cheap at any length."""

from typing import Any

import truetile as tt
from truetile.testing.case import Case
from truetile.testing.conformance import calls, parts
from truetile.testing.conformance.accuracy import Errors, Expectation, acceptable
from truetile.testing.conformance.algebra import library_of


def require_right(case: object, errors: Errors) -> None:
    if not acceptable(errors):
        raise tt.Error(f"{case} gives a wrong result, so it is not timed: {errors}")


def spot_check(case: Case, arguments: dict[str, Any], arriving: dict[str, Any]) -> Errors:
    """Compare a sample of the rows with the reference, and raise if they are off."""
    sample = parts.sample(case)
    # With no gradient arriving at the other rows, the sample alone decides dk and dv.
    sparse = {name: library_of(array).zeros_like(array) for name, array in arriving.items()}
    for name, array in arriving.items():
        for part in sample:
            part.view(name, sparse[name])[...] = part.view(name, array)
    results = calls.compute(case, arguments, sparse)
    errors = Expectation(case, sample, arguments | sparse).errors(results)
    require_right(case, errors)
    return errors
