"""Registers a function of _core as a torch op."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from truetile._arrays import TorchKind
from truetile._memory import intercepts_ops
from truetile.errors import Error, InvalidArgument, Unsupported
from truetile.ops import _batching, _flops
from truetile.ops._derivatives import Backward, record
from truetile.ops._parameters import Values, parse
from truetile.ops._views import write_through_bases

Function = Callable[..., Any]

EAGER = TorchKind(torch)  # of the tensors that reach a kernel

_LIBRARY = torch.library.Library("truetile", "DEF")

# With exact strides, inductor passes the layouts that eager code would, and caches as they lie.
_TAGS = (
    torch.Tag.pt2_compliant_tag,
    getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order),
)


def is_dtensor(value: Any) -> bool:
    """Without importing the class, which is slow."""
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


class Operation:
    """An op whose flat arguments stand for the tuples that _core takes.

    `groups` declare those tuples. `run`, which computes the results, and `fake`, which gives their
    shapes, take one argument for each. Exported programs hold the schema, so it must not change.

    When a gradient is wanted, the op records `backward`, or gives way to `for_training`, which
    takes the flat arguments. With neither it raises: torch's default would only warn.
    """

    def __init__(
        self,
        name: str,
        groups: Sequence[str],
        returns: str,
        run: Function,
        fake: Function,
        *,
        backward: Backward | None = None,
        for_training: Function | None = None,
        flops: _flops.Formula | None = None,
        vmap: _batching.Rule = _batching.one_by_one,
    ) -> None:
        self.name = name
        self.groups = tuple(map(parse, groups))
        self._backward, self._for_training = backward, for_training
        arguments = ", ".join(each.declaration() for group in self.groups for each in group)
        _LIBRARY.define(f"{name}({arguments}) -> {returns}", tags=_TAGS)
        self.op = getattr(torch.ops.truetile, name).default

        def kernel(*flat: Any) -> Any:
            return run(*self.decode(flat))

        def fake_kernel(*flat: Any) -> Any:
            self._require_all_meta_or_none(flat)
            return fake(*self.decode(flat))

        torch.library.register_kernel(self.op, None, kernel, lib=_LIBRARY)
        torch.library.register_fake(self.op, fake_kernel, lib=_LIBRARY)
        # After a graph break, Dynamo would try to compile these.
        batched = torch._disable_dynamo(lambda *flat: _batching.kernel(self.op, vmap, flat))
        _LIBRARY.impl(name, batched, "FuncTorchBatched")
        autograd = torch._disable_dynamo(lambda keys, *flat: self._autograd(keys, flat))
        _LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
        if flops is not None:
            _flops.register(self.op, flops, _LIBRARY)
        if self.op._schema.is_mutable:
            torch.library.register_torch_dispatch(
                self.op, FunctionalTensorMode, write_through_bases, lib=_LIBRARY
            )
            # _core knows these. torch's fallback would return the written argument as the result.
            for key in ("Negative", "ZeroTensor"):
                _LIBRARY.impl(name, torch.library.fallthrough_kernel, key)

    def call(self, *groups: Values) -> Any:
        flat: list[Any] = []
        for index, parameters in enumerate(self.groups):  # older Dynamo cannot trace strict zips
            for position, parameter in enumerate(parameters):
                value = groups[index][position]
                self._require_local(parameter.name, value)
                flat.extend(parameter.encode(value))
        if torch.compiler.is_dynamo_compiling():
            return self.op(*flat)
        try:
            return self.op(*flat)
        except (AssertionError, NotImplementedError, TypeError) as error:
            if not isinstance(error, Error):
                self._blame_a_subclass(flat, error)
            raise

    def decode(self, flat: Values) -> list[Values]:
        values = iter(flat)
        return [tuple([each.decode(values) for each in group]) for group in self.groups]

    def _autograd(self, keys: Any, flat: Values) -> Any:
        def compute() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.op.redispatch(keys & torch._C._after_autograd_keyset, *flat)

        tensors = [tensor for _, tensor in self._named_tensors(flat)]
        if not EAGER.wants_gradient(tensors):
            return compute()
        if self._for_training is not None:
            return self._for_training(*flat)
        if self._backward is None:
            return EAGER.refuse_gradient(self.name, tensors)
        return record(compute, self._backward, flat)

    def _named_tensors(self, flat: Sequence[Any]) -> list[tuple[str, torch.Tensor]]:
        return [
            (argument.name, tensor)
            for argument, value in zip(self.op._schema.arguments, flat, strict=True)
            for tensor in (value if isinstance(value, list) else [value])
            if isinstance(tensor, torch.Tensor)
        ]

    def _require_local(self, name: str, value: Any) -> None:
        for tensor in value if isinstance(value, tuple) else (value,):
            if is_dtensor(tensor):
                raise Unsupported(
                    f"{name} is a DTensor; its to_local() is accepted. DTensors are served by "
                    "attention, varlen_attention and merge_attention, if the first argument is one"
                )

    def _blame_a_subclass(self, flat: Sequence[Any], error: Exception) -> None:
        """Those are the errors with which a subclass, or torch for it, declines an op."""
        for name, tensor in self._named_tensors(flat):
            if intercepts_ops(type(tensor)):
                reason = str(error).partition("\n")[0]
                raise Unsupported(
                    f"{name} is a {type(tensor).__name__}, which did not serve {self.op} "
                    f"({reason}); a plain tensor is accepted"
                ) from error

    # One meta tensor sends the whole call here, where nothing is computed.
    def _require_all_meta_or_none(self, flat: Values) -> None:
        tensors = self._named_tensors(flat)
        first_name, first = tensors[0]
        for name, tensor in tensors:
            if (tensor.device.type == "meta") != (first.device.type == "meta"):
                raise InvalidArgument(
                    f"{name} is on {tensor.device}; it must be on {first.device}, like {first_name}"
                )


class Attending:
    """The two ops of a function that gives (out, lse).

    The second, whose name ends in _out, takes `out` last, writes it and returns the LSE. `run`
    takes `out`, or None, before the groups.
    """

    def __init__(
        self,
        name: str,
        groups: Sequence[str],
        run: Function,
        fake: Function,
        flops: _flops.Formula,
        **rules: Any,
    ) -> None:
        """`rules` are for the first op."""
        self.allocating = Operation(
            name, groups, "(Tensor, Tensor)", partial(run, None), fake, flops=flops, **rules
        )
        self.writing = Operation(
            f"{name}_out",
            (*groups, "Tensor! out"),
            "Tensor",
            lambda *values: run(*values[-1], *values[:-1])[1],
            lambda *values: fake(*values[:-1])[1],
            flops=flops,
        )

    def call(self, out: Any, *groups: Values) -> tuple[Any, Any]:
        if out is not None:
            return out, self.writing.call(*groups, (out,))
        out, lse = self.allocating.call(*groups)
        return out, lse
