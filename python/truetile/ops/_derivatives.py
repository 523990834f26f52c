"""The autograd node of an op.

torch.library.register_autograd makes one that torch.func refuses. This one records a single level
of autograd, as the nodes of torch's own ops do, so the dispatcher can stack transforms on it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

from truetile.ops._parameters import Values

# From the op's arguments, its results and their gradients, to the gradients of its first tensors.
Backward = Callable[[Values, Values, Values], Sequence[Any]]


def record(compute: Callable[[], Any], backward: Backward, flat: Values) -> Any:
    """Return `compute()`, which is the op below autograd, with a node that runs `backward`."""
    tensors = [each for value in flat for each in _as_list(value) if torch.is_tensor(each)]
    with enable_single_level_autograd_function():
        return Derivative.apply(compute, backward, flat, *tensors)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _replace(flat: Values, replace: Callable[[Any], Any]) -> Values:
    return tuple([*map(replace, x)] if isinstance(x, list) else replace(x) for x in flat)


class Derivative(_SingleLevelFunction):  # type: ignore[misc]
    # Compiled autograd asks every node for this.
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[], Any], backward: Backward, flat: Values, *tensors: Any
    ) -> Values:
        # apply() has turned both off, which would hide the op from any outer transform.
        with torch.enable_grad(), _set_fwd_grad_enabled(True):
            results = tuple(compute())
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *results)
        ctx.differentiate, ctx.inputs = backward, len(tensors)
        ctx.constants = _replace(flat, lambda x: ... if torch.is_tensor(x) else x)
        return results

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> Values:
        saved = iter(ctx.saved_tensors)
        flat = _replace(ctx.constants, lambda x: next(saved) if x is ... else x)
        gradients = ctx.differentiate(flat, tuple(saved), arriving)
        return None, None, None, *gradients, *[None] * (ctx.inputs - len(gradients))
