"""The truetile calls that a case stands for. Nothing here looks at a result."""

from typing import Any

import numpy as np

import truetile as tt
from truetile._backward import attention_backward, attention_forward
from truetile.testing.case import Case
from truetile.testing.conformance import algebra, dropout

GRADIENTS = ("dq", "dk", "dv", "dsinks")


def _seeded(case: Case, arguments: dict[str, Any]) -> dict[str, Any]:
    if not case.dropout:
        return arguments
    return arguments | {"dropout_seed": algebra.beside(np.array([dropout.SEED]), arguments["q"])}


def forward(case: Case, arguments: dict[str, Any]) -> dict[str, Any]:
    if case.dropout:
        out, lse = attention_forward(**_seeded(case, arguments))
    else:
        out, lse = getattr(tt, case.operation)(**arguments, return_lse=True)
    return {"out": out, "lse": lse}


def compute(case: Case, arguments: dict[str, Any], arriving: dict[str, Any]) -> dict[str, Any]:
    """Every result of the case, by name."""
    results = forward(case, arguments)
    if case.backward:
        gradients = zip(
            GRADIENTS,
            attention_backward(**_seeded(case, arguments), **results, **arriving),
            strict=True,
        )
        results |= {name: gradient for name, gradient in gradients if gradient is not None}
    return results


def plan(case: Case, arguments: dict[str, Any], arch: str | None = None) -> tt.Plan:
    operation = f"{case.operation}_backward" if case.backward else case.operation
    return tt.explain(operation, **arguments, arch=arch)
