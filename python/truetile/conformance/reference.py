"""Attention as its definition states it, in NumPy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetile._case import Case
from truetile._machine import DTYPES, as_float64

Floats = NDArray[np.floating[Any]]

# The GPU's tanh has a relative error of 2^-11, which softcap passes on to the logits.
LSE_TOLERANCE = 1e-4
SOFTCAP_LSE_TOLERANCE = 2**-11


@dataclass(frozen=True)
class Head:
    """Some query rows of one head, with all that they attend to."""

    case: Case
    rows: NDArray[np.int64]
    q: Floats
    k: Floats
    v: Floats
    sink: float
    slope: float

    @classmethod
    def of(
        cls, case: Case, arguments: dict[str, Any], batch: int, head: int, rows: NDArray[np.int64]
    ) -> "Head":
        kv_head = head // (case.heads // case.kv_heads)
        return cls(
            case,
            rows,
            q=as_float64(arguments["q"][batch, :, head])[rows],
            k=as_float64(arguments["k"][batch, :, kv_head]),
            v=as_float64(arguments["v"][batch, :, kv_head]),
            sink=float(arguments["sinks"][head]) if case.sinks else -np.inf,
            slope=float(arguments["alibi_slopes"][head]) if case.alibi else 0.0,
        )

    def attend(self, store: Callable[[Floats], Floats]) -> tuple[Floats, Floats]:
        """The output and LSE, when every intermediate matrix goes through `store`."""
        case = self.case
        ahead = np.arange(case.keys) - (self.rows[:, None] + case.keys - case.queries)
        left, right = (np.inf if bound in (None, -1) else bound for bound in case.window)
        visible = (-ahead <= left) & (ahead <= (0 if case.causal else right))

        scale = case.head_dim**-0.5 if case.scale is None else case.scale
        scores = store(store(store(self.q) @ store(self.k).T) * scale)
        if case.softcap:
            scores = store(case.softcap * np.tanh(scores / case.softcap))
        if case.alibi:
            scores = store(scores - self.slope * np.abs(ahead))
        scores = np.where(visible, scores, -np.inf)

        top = scores.max(axis=1, initial=max(self.sink, -1e38), keepdims=True)
        weights = np.exp(scores - top)
        total = weights.sum(axis=1, keepdims=True) + np.exp(self.sink - top)
        with np.errstate(divide="ignore"):
            lse = (top + np.log(total))[:, 0]
        return store(store(weights / np.where(total > 0, total, 1)) @ store(self.v)), lse


@dataclass(frozen=True)
class Errors:
    """Largest absolute errors against float64, and their limits."""

    out: float
    out_limit: float
    lse: float
    lse_limit: float

    @property
    def acceptable(self) -> bool:
        return self.out <= self.out_limit and self.lse <= self.lse_limit


def measure_errors(
    case: Case,
    arguments: dict[str, Any],
    result: tuple[Any, Any],
    heads: Iterable[tuple[int, int]],
    rows: NDArray[np.int64],
) -> Errors:
    """Compare the given (batch, head) pairs and rows of a result with the reference.

    The output may be off by twice as much as plain attention in the same dtype.
    """

    def in_dtype(values: Floats) -> Floats:
        return values.astype(DTYPES[case.dtype]).astype(np.float32)  # as matrix units sum

    def largest(values: Floats) -> float:
        return float(np.abs(values).max(initial=0))

    out, lse = result
    found = [(0.0, 0.0, 0.0, 0.0)]
    for batch, index in heads:
        head = Head.of(case, arguments, batch, index, rows)
        exact_out, exact_lse = head.attend(lambda values: values)
        plain_out = head.attend(in_dtype)[0]
        our_lse = as_float64(lse[batch, index])[rows]
        unequal = our_lse != exact_lse
        found.append(
            (
                largest(as_float64(out[batch, :, index])[rows] - exact_out),
                largest(plain_out - exact_out),
                largest(our_lse[unequal] - exact_lse[unequal]),
                largest(exact_lse[np.isfinite(exact_lse)]),
            )
        )
    out_error, plain_error, lse_error, largest_lse = np.max(found, axis=0).tolist()
    lse_limit = (SOFTCAP_LSE_TOLERANCE if case.softcap else LSE_TOLERANCE) * max(largest_lse, 1)
    return Errors(out_error, 2 * plain_error, lse_error, lse_limit)
