"""The call that is timed for a case."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import truetile as tt
from truetile._backward import attention_backward
from truetile.testing.bench.timing import Work
from truetile.testing.case import Case
from truetile.testing.conformance import calls
from truetile.testing.machine import as_torch, find_torch


def as_leaf(array: Any) -> Any:
    return as_torch(array).detach().requires_grad_()


def backward_alone(out: Any, leaves: Sequence[Any], dout: Any) -> Work:
    """The graph is kept and the gradients are returned, so none is added to an earlier one."""
    import torch

    return partial(torch.autograd.grad, out, leaves, as_torch(dout), retain_graph=True)


def our_work(case: Case, arguments: dict[str, Any], arriving: dict[str, Any]) -> Work:
    attend = getattr(tt, case.operation)
    if not case.backward:
        return partial(attend, **arguments)
    if find_torch() is None:
        return partial(
            attention_backward, **arguments, **calls.forward(case, arguments), **arriving
        )
    tensors = {name: as_torch(value) for name, value in arguments.items()}
    leaves = {
        name: as_leaf(tensors[name])
        for name in ("q", "k", "v", "sinks")
        if tensors[name] is not None
    }
    return backward_alone(attend(**tensors | leaves), list(leaves.values()), arriving["dout"])
