"""The functions of _core as torch's autograd nodes, for calls that want a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from truetile import _core
from truetile._arrays import Kind, kind_of
from truetile._config import run_with
from truetile._values import settled
from truetile.errors import InvalidArgument, Unsupported

Values = tuple[Any, ...]


def attention(
    kind: Kind,
    tensors: Values,
    packing: Values,
    options: Values,
    return_lse: bool,
    settings: _core.Settings | None,
) -> Any:
    require_differentiable(tensors)
    *differentiable, alibi_slopes, _ = tensors
    return_lse = _core.to_flag("return_lse", return_lse)
    options = settled(options)
    results = Attention.apply((kind, alibi_slopes, packing, options, settings), *differentiable)
    return results if return_lse else results[0]


def require_differentiable(tensors: Values) -> None:
    """For a call of attention that wants a gradient."""
    *differentiable, alibi_slopes, out = tensors
    if _requires_grad(alibi_slopes):
        raise Unsupported(
            "alibi_slopes requires grad, and only q, k, v and sinks have gradients; "
            "alibi_slopes.detach() is accepted"
        )
    if out is not None:
        named = zip(("q", "k", "v", "sinks", "out"), (*differentiable, out), strict=True)
        culprit = next(name for name, tensor in named if _requires_grad(tensor))
        raise InvalidArgument(
            f"out is given, and {culprit} requires grad; "
            "out is accepted only when no gradient is wanted, as under torch.no_grad()"
        )


class Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, constants: Values, q: Any, k: Any, v: Any, sinks: Any) -> Any:
        kind, alibi_slopes, packing, options, settings = constants
        tensors = (q, k, v, sinks, alibi_slopes)
        results = _core.attention_with_residual(kind, tensors, packing, options, settings)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results, *tensors, *packing[:2])
        # Backward may run on another thread, which does not see this one's settings.
        ctx.constants = (packing[2:], options, settings)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> Values:
        hints, options, settings = ctx.constants
        out, lse, residual, q, k, v, sinks, alibi_slopes, *offsets = ctx.saved_tensors
        tensors, packing = (q, k, v, sinks, alibi_slopes), (*offsets, *hints)
        results = (out, lse, *_arriving(out, dout, dlse), residual)
        kind = kind_of("q", q)  # a mode or a transform may have begun since forward
        arguments = (kind, tensors, packing, options, results, settings)
        return None, *_first_derivative(
            lambda: run_with(settings, kind.core.attention_backward, *arguments),
            *tensors,
            dout,
            dlse,
        )


def merge_attention(kind: Kind, outs: Values, lses: Values) -> Any:
    return Merge.apply(kind, *outs, *lses)


class Merge(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, kind: Kind, *parts: Any) -> Any:
        results = _core.merge_attention(kind, *halves(parts))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parts)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> Values:
        parts = ctx.saved_tensors
        gradients = _arriving(parts[0], dout, dlse)
        kind = kind_of("outs[0]", parts[0])
        return None, *_first_derivative(
            lambda: kind.core.merge_attention_backward(kind, *halves(parts), *gradients),
            *parts,
            dout,
            dlse,
        )


def halves(values: Any) -> tuple[Any, Any]:
    return values[: len(values) // 2], values[len(values) // 2 :]


def _requires_grad(tensor: Any) -> bool:
    return getattr(tensor, "requires_grad", False)


def _arriving(out: Any, dout: Any, dlse: Any) -> tuple[Any, Any]:
    """The gradients of out and LSE, of which either may be None, as the bindings take them."""
    return torch.zeros_like(out) if dout is None else _dense(dout), _dense(dlse)


def _dense(gradient: Any) -> Any:
    """Autograd may send a sparse gradient."""
    return gradient if gradient is None or gradient.layout is torch.strided else gradient.to_dense()


def refuse_tangents(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise Unsupported(
                "an argument is a dual tensor, and truetile's operations have no forward-mode "
                "derivative; use backward mode, or pass its primal"
            )


def _first_derivative(compute: Callable[[], Values], *dependencies: Any) -> Values:
    """Return `compute()`. Under create_graph=True, differentiating that raises."""
    # Under a transform the ops serve, and they refuse it themselves.
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return compute()
    gradients: Values = FirstDerivative.apply(compute, *dependencies)
    return gradients


# torch's once_differentiable looks only at the arriving gradients, so it lets a gradient penalty
# pass for a constant.
class FirstDerivative(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Values], *dependencies: Any) -> Values:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Values:
        refuse_second_derivative()


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise Unsupported(
        "a second derivative was asked for, and truetile's operations have only a first; "
        "detach the gradients that pass through them"
    )
