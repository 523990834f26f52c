"""How far a result of scaled_mm is from the float64 product, and how far it may be.

The tolerances are for random data, and much tighter than the bounds that hold for every input.
"""

from math import inf
from typing import Any

import ml_dtypes

from truetile.testing.conformance.accuracy import Error, Errors, one_rounding
from truetile.testing.conformance.algebra import cast, largest, library_of
from truetile.testing.conformance.formats import decode
from truetile.testing.machine import DTYPES

EXACT_TOLERANCE = 1e-5
FAST_TOLERANCE = 3e-3


def _row_norms(matrix: Any) -> Any:
    return (matrix * matrix).sum(-1) ** 0.5


def relative_error(actual: Any, exact: Any) -> float:
    """In the Frobenius norm."""
    norm = library_of(exact).linalg.norm
    error, size = float(norm(cast(actual, "float64") - exact)), float(norm(exact))
    return error / size if size else 0.0 if error == 0 else inf


class ExpectedProduct:
    """The reference for every `step`-th row of a call, counting back from the last."""

    def __init__(self, arguments: dict[str, Any], step: int = 1) -> None:
        self._fast = arguments.get("fast", False)
        a, b = decode(arguments["a"]), decode(arguments["b"])
        self._rows = slice((len(a) - 1) % step, None, step)
        bias = arguments.get("bias")
        alpha: Any = arguments.get("alpha")
        alpha = alpha.item() if hasattr(alpha, "item") else alpha
        a = a[self._rows] * (1 if alpha is None else alpha)
        self.exact = a @ b.T
        # What an element's error is measured against, as the element itself may cancel to nothing.
        # Folding errs in proportion to the largest values of two rows, wherever they lie.
        self._size = _row_norms(a)[:, None] * _row_norms(b) if self._fast else abs(a) @ abs(b).T
        if bias is not None:
            self.exact += decode(bias)
            self._size += abs(decode(bias))

    def errors(self, out: Any) -> Errors:
        """The error of the whole, and that of the worst element as a share of its allowance."""
        dtype = str(out.dtype).removeprefix("torch.")
        out = cast(out[self._rows], "float64")
        tolerance = FAST_TOLERANCE if self._fast else EXACT_TOLERANCE
        allowed = tolerance * self._size + one_rounding(1, dtype) * abs(self.exact)
        allowed += float(ml_dtypes.finfo(DTYPES[dtype]).smallest_subnormal)
        if dtype != "float32":
            # An error in the sum counts twice where it tips the rounding. This passes the fast
            # route's limit only where a few elements that round badly hold the whole norm.
            rounding = relative_error(cast(self.exact, dtype), self.exact)
            tolerance = max(tolerance, rounding + 2 * EXACT_TOLERANCE)
        return {
            "relative": Error(relative_error(out, self.exact), tolerance),
            "element": Error(largest((out - self.exact) / allowed), 1),
        }
