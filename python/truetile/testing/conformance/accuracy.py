"""How far results are from the float64 reference, and how far they may be."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from truetile.testing.case import Case
from truetile.testing.conformance.algebra import cast, join, largest, library_of
from truetile.testing.conformance.parts import Part
from truetile.testing.conformance.reference import attend
from truetile.testing.machine import DTYPES

# The GPU's tanh has a relative error of 2^-11, which softcap passes on to the logits.
LSE_TOLERANCE = 1e-4
SOFTCAP_LSE_TOLERANCE = 2**-11


@dataclass(frozen=True)
class Error:
    """The largest absolute error of one result."""

    found: float
    limit: float


Errors = dict[str, Error]


def acceptable(errors: Errors) -> bool:
    return all(error.found <= error.limit for error in errors.values())


def distance(actual: Any, exact: Any) -> float:
    with np.errstate(invalid="ignore"):  # an LSE of -inf equals itself
        return largest(library_of(exact).where(actual == exact, 0, actual - exact))


def lse_limit(exact: Any, tolerance: float = LSE_TOLERANCE) -> float:
    return tolerance * max(largest(exact[library_of(exact).isfinite(exact)]), 1)


def one_rounding(magnitude: float, dtype: str) -> float:
    return magnitude * float(ml_dtypes.finfo(DTYPES[dtype]).eps) / 2


def error_limit(plain: Any, exact: Any, dtype: str) -> float:
    """Twice the error of the plain formula, or one rounding where that happens to be exact."""
    # With one key to a query, dq and dk are 0 only because terms of about 1 cancel.
    return max(2 * distance(plain, exact), one_rounding(largest(exact) or 1, dtype))


class Expectation:
    """The reference for some parts of a case. Any number of results can be held against it."""

    def __init__(self, case: Case, parts: list[Part], inputs: dict[str, Any]) -> None:
        self._parts = parts
        exact = [attend(part, inputs, "float64") for part in parts]
        plain = [attend(part, inputs, case.dtype) for part in parts]
        self._exact, self._limits = {}, {}
        for name in exact[0]:
            exacts, plains = ([found[name] for found in each] for each in (exact, plain))
            if name == "dsinks":
                self._exact[name], self._limits[name] = self._dsinks(case, inputs, exacts, plains)
            else:
                self._exact[name] = join(exacts)
                self._limits[name] = _limit(case, name, join(plains), self._exact[name])

    def tighten(self, name: str, limit: float) -> None:
        self._limits[name] = min(self._limits[name], limit)

    def errors(self, results: dict[str, Any]) -> Errors:
        errors = {}
        for name, exact in self._exact.items():
            actual = results[name]
            if name != "dsinks":
                actual = join([part.matrices(name, actual) for part in self._parts])
            errors[name] = Error(distance(actual, exact), self._limits[name])
        return errors

    def _dsinks(
        self, case: Case, inputs: dict[str, Any], exacts: list[Any], plains: list[Any]
    ) -> tuple[Any, float]:
        def per_head(terms_of_parts: list[Any]) -> Any:
            sums = 0 * cast(inputs["sinks"], "float64")
            for part, terms in zip(self._parts, terms_of_parts, strict=True):
                sums[part.heads] += terms.sum((0, 3, 4)).flatten()
            return sums

        # In so few sums, plain attention's errors often cancel by luck. What it typically does is
        # to round each term twice, and independent roundings add in quadrature.
        exact = per_head(exacts)
        typical = 2 * one_rounding(largest(per_head([x**2 for x in exacts])) ** 0.5, case.dtype)
        return exact, 2 * max(distance(per_head(plains), exact), typical)


def _limit(case: Case, name: str, plain: Any, exact: Any) -> float:
    if name == "out":
        return 2 * distance(plain, exact)
    if name == "lse":
        return lse_limit(exact, SOFTCAP_LSE_TOLERANCE if case.softcap else LSE_TOLERANCE)
    return error_limit(plain, exact, case.dtype)
