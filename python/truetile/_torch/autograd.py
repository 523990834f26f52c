"""The autograd nodes, which eager calls and the registered ops share.

They record a single level of autograd, as the nodes of torch's own ops do, so the dispatcher can
stack transforms on them. torch.library.register_autograd makes a node that torch.func refuses.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree as pytree

from truetile import _core
from truetile._backend import Backend
from truetile._config import run_with, settings
from truetile._values import to_bounds, to_flag, to_scalar
from truetile.errors import InvalidArgument, Unsupported

Call = dict[str, Any]  # the keywords of a method of _core.Operations
Values = tuple[Any, ...]
Forward = Callable[[], Values]
Backward = Callable[[Call], Values]

_IMMUTABLE = {bool, int, float, type(None)}
_DIFFERENTIABLE = ("q", "k", "v", "sinks")
_DENSE_TENSORS = (*_DIFFERENTIABLE, "alibi_slopes", "dropout_seed")
_BIASES = ("bias", "relative_bias")
_MASKED_TENSORS = (*_DENSE_TENSORS, *_BIASES)
_PACKED_TENSORS = (*_DENSE_TENSORS, "cu_seqlens_q", "cu_seqlens_k")


class Node(_SingleLevelFunction):  # type: ignore[misc]
    # Compiled autograd asks every node for this.
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class Attention(Node):
    @classmethod
    def record(cls, call: Call, forward: Forward, backward: Backward) -> Any:
        """Return `forward()`, which is (out, lse, residual). The node takes `call` over."""
        require_differentiable(call)
        biases = (call["bias"], call["relative_bias"]) if "bias" in call else ()
        return cls.apply(
            (call, forward, backward), call["q"], call["k"], call["v"], call["sinks"], *biases
        )

    @staticmethod
    def forward(ctx: Any, constants: Values, *_: Any) -> Values:
        call, forward, backward = constants
        results: Values = forward()
        names = (
            _PACKED_TENSORS
            if "cu_seqlens_q" in call
            else _MASKED_TENSORS
            if "bias" in call
            else _DENSE_TENSORS
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results, *map(call.pop, names))
        ctx.constants = backward, names, call
        return results

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any, _: None) -> Values:
        backward, names, options = ctx.constants
        out, lse, residual, *tensors = ctx.saved_tensors
        call = {name: tensors[index] for index, name in enumerate(names)}
        dout, dlse = arriving(out, dout, dlse)
        results = {"out": out, "lse": lse, "dout": dout, "dlse": dlse, "residual": residual}
        wanted = ctx.needs_input_grad[5:]
        if wanted:
            results["return_dbias"], results["return_drelative_bias"] = wanted
        dq, dk, dv, dsinks, *given = backward({**call, **options, **results})
        dbiases = [given.pop(0) if is_wanted else None for is_wanted in wanted]
        return None, dq, dk, dv, None if call["sinks"] is None else dsinks, *dbiases


class Merge(Node):
    @classmethod
    def record(cls, call: Call, forward: Forward, backward: Backward) -> Any:
        return cls.apply(forward, backward, *call["outs"], *call["lses"])

    @staticmethod
    def forward(ctx: Any, forward: Forward, backward: Backward, *parts: Any) -> Values:
        results = forward()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parts)
        ctx.differentiate = backward
        return results

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> Values:
        parts = ctx.saved_tensors
        outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        dout, dlse = arriving(outs[0], dout, dlse)
        call = {"outs": outs, "lses": lses, "dout": dout, "dlse": dlse}
        return None, None, *ctx.differentiate(call)


class GroupedMm(Node):
    """`backward(name, call)` runs a method of _core.Operations."""

    @classmethod
    def record(
        cls, call: Call, forward: Callable[[], Any], backward: Callable[[str, Call], Any]
    ) -> Any:
        return cls.apply((call, forward, backward), call["a"], call["b"], call["bias"])

    @staticmethod
    def forward(ctx: Any, constants: Values, *_: Any) -> Any:
        call, forward, ctx.run = constants
        kept = call["a"], call["b"], call["offsets"]
        leaves, ctx.layout = pytree.tree_flatten(kept)
        ctx.options = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(
            *(leaf if isinstance(leaf, torch.Tensor) else None for leaf in leaves)
        )
        return forward()

    @staticmethod
    def backward(ctx: Any, dout: Any) -> Values:
        saved = zip(ctx.saved_tensors, ctx.options, strict=True)
        leaves = [option if tensor is None else tensor for tensor, option in saved]
        a, b, offsets = pytree.tree_unflatten(leaves, ctx.layout)
        dtype = next((x.dtype for x in (a, b) if isinstance(x, torch.Tensor)), torch.bfloat16)
        dout = _dense(dout).to(dtype)

        def plain(operand: Any) -> Any:
            """These products sum across a quantised operand's blocks."""
            is_plain = isinstance(operand, torch.Tensor)
            return operand if is_plain else ctx.run("dequantize", {"t": operand, "dtype": dtype})

        def summed_over_rows(rows: Any, **options: Any) -> Any:
            call = {"dout": dout, "a": rows, "offsets": offsets, **options}
            return ctx.run("grouped_mm_weight_gradient", call)

        def gradients() -> Values:
            da = db = dbias = None
            if ctx.needs_input_grad[1]:
                call = {"a": dout, "b": plain(b).mT, "offsets": offsets, "fast": False, "out": None}
                da = ctx.run("grouped_mm", call)
            if ctx.needs_input_grad[2]:
                db = summed_over_rows(plain(a))
            if ctx.needs_input_grad[3]:
                ones = dout.new_ones(dout.shape[0], 8)  # the fewest columns that an operand has
                dbias = summed_over_rows(ones, out_dtype=torch.float32)[..., 0]
            return da, db, dbias

        return None, *first_derivative(gradients, (a, b, dout))


# torch's once_differentiable looks only at the arriving gradients, so it lets a gradient penalty
# pass for a constant.
class FirstDerivative(Node):
    @classmethod
    def record(cls, dependencies: Any, forward: Forward) -> Any:
        return cls.apply(forward, *pytree.tree_leaves(dependencies))

    @staticmethod
    def forward(ctx: Any, forward: Forward, *dependencies: Any) -> Values:
        return forward()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise Unsupported(
            "a second derivative was asked for, and truetile's operations have only a first; "
            "detach the gradients that pass through them"
        )


class Eager:
    """The differentiable methods of _core.Operations, for calls that bypass the dispatcher."""

    def __init__(self, ops: _core.Operations, backend_of: Callable[[str, Any], Backend]) -> None:
        self._ops, self._backend_of = ops, backend_of

    def attention(self, **call: Any) -> Any:
        return self._attend(self._ops.attention, "attention_backward", call)

    def masked_attention(self, **call: Any) -> Any:
        return self._attend(self._ops.masked_attention, "masked_attention_backward", call)

    def varlen_attention(self, **call: Any) -> Any:
        return self._attend(self._ops.varlen_attention, "varlen_attention_backward", call)

    def merge_attention(self, **call: Any) -> Any:
        backward = partial(self._backward, "merge_attention_backward", settings.get())
        return Merge.record(call, lambda: self._ops.merge_attention(**call), backward)

    def grouped_mm(self, **call: Any) -> Any:
        chosen = settings.get()

        def backward(name: str, call: Call) -> Any:
            first = pytree.tree_leaves(call)[0]
            return run_with(chosen, getattr(self._backend_of(name, first).ops, name), call)

        return GroupedMm.record(call, lambda: self._ops.grouped_mm(**call), backward)

    def _attend(self, forward: Callable[..., Values], backward: str, call: Call) -> Any:
        if call["out"] is not None:
            require_differentiable(call)
        del call["out"]
        return_lse = to_flag("return_lse", call.pop("return_lse"))
        _settle(call)
        results = Attention.record(
            call,
            lambda: forward(**call, return_lse=True, return_residual=True),
            partial(self._backward, backward, settings.get()),
        )
        return results[:2] if return_lse else results[0]

    def _backward(self, name: str, chosen: _core.Settings | None, call: Call) -> Values:
        """It may run on another thread, or under a mode or a transform that began after forward."""
        first = call["q"] if "q" in call else call["outs"][0]
        method = getattr(self._backend_of(name, first).ops, name)
        return first_derivative(partial(run_with, chosen, method, call), call)


def _settle(call: Call) -> None:
    """Make the options safe to keep for backward, while the caller changes a list or a tensor."""
    if type(window := call["window"]) is not tuple or not _IMMUTABLE.issuperset(map(type, window)):
        call["window"] = to_bounds("window", window)
    for name in ("causal", "deterministic", "scale", "softcap", "dropout_p"):
        if type(call[name]) not in _IMMUTABLE:
            call[name] = to_scalar(name, call[name])


def require_differentiable(call: Call) -> None:
    """For a call of attention that wants a gradient."""
    if _requires_grad(call.get("alibi_slopes")):
        raise Unsupported(
            "alibi_slopes requires grad, and only q, k, v, sinks and biases have gradients; "
            "alibi_slopes.detach() is accepted"
        )
    if call.get("out") is not None:
        culprit = next(
            name for name in (*_DIFFERENTIABLE, *_BIASES, "out") if _requires_grad(call.get(name))
        )
        raise InvalidArgument(
            f"out is given, and {culprit} requires grad; "
            "out is accepted only when no gradient is wanted, as under torch.no_grad()"
        )


def _requires_grad(tensor: Any) -> bool:
    return getattr(tensor, "requires_grad", False)


def arriving(out: Any, dout: Any, dlse: Any) -> tuple[Any, Any]:
    """The gradients of out and LSE, of which either may be None, as the bindings take them."""
    return torch.zeros_like(out) if dout is None else _dense(dout), _dense(dlse)


def _dense(gradient: Any) -> Any:
    """Autograd may send a sparse gradient."""
    return gradient if gradient is None or gradient.layout is torch.strided else gradient.to_dense()


def first_derivative(compute: Forward, dependencies: Any) -> Values:
    """Return `compute()`. Under create_graph=True, differentiating that raises."""
    # Under a transform the ops serve, and they refuse it themselves.
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return compute()
    gradients: Values = FirstDerivative.record(dependencies, compute)
    return gradients
