"""How far a result is from its reference, how far it may be, and what a check found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile.testing.arrays import DTYPES, as_bytes, largest, library_of, on_host, same

LSE_TOLERANCE = 1e-4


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


def differing_bytes(actual: Any, expected: NDArray[Any]) -> Error:
    ours, wanted = on_host(as_bytes(actual.reshape(-1))), as_bytes(expected.reshape(-1))
    return Error(int((ours != wanted).sum()) if ours.shape == wanted.shape else wanted.size, 0)


def same_results(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(same(first[name], second[name]) for name in second)


def require_right(case: object, errors: Errors) -> None:
    if not acceptable(errors):
        raise tt.Error(f"{case} gives a wrong result, so it is not timed: {errors}")


@dataclass(frozen=True)
class Outcome:
    case: str
    kernel: str
    passed: bool
    details: dict[str, Any] = field(default_factory=dict)
    helpers: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, case: object, kernels: tt.Plan | Sequence[str], errors: Errors, repeatable: bool
    ) -> "Outcome":
        """`kernels` is a plan, or the main kernel and then the auxiliary ones."""
        if isinstance(kernels, tt.Plan):
            kernels = [str(kernels.kernel), *kernels.helpers]
        kernel, *helpers = kernels
        details: dict[str, Any] = {}
        for name, error in errors.items():
            details[name] = float(f"{error.found:.3g}")
            details[f"{name}_limit"] = float(f"{error.limit:.3g}")
        details["repeatable"] = repeatable
        return cls(str(case), kernel, acceptable(errors) and repeatable, details, tuple(helpers))

    def as_json(self) -> dict[str, Any]:
        summary = {"case": self.case, "kernel": self.kernel, "passed": self.passed}
        return summary | self.details | ({"helpers": self.helpers} if self.helpers else {})


def describe(*words: str) -> str:
    """A case's name, from the words that are not empty."""
    return " ".join(filter(None, words))
