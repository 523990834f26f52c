"""Registers a function of _core as a torch op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from truetile._arrays import TorchKind
from truetile.errors import InvalidArgument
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


class Operation:
    """An op whose flat arguments stand for the tuples that _core takes.

    `groups` declare those tuples. `run`, which computes the results, and `fake`, which gives their
    shapes, take one argument for each. Exported programs hold the schema, so it must not change.
    """

    def __init__(
        self,
        name: str,
        groups: Sequence[str],
        returns: str,
        run: Function,
        fake: Function,
        backward: Function | None = None,
        setup_context: Function | None = None,
    ) -> None:
        self.name = name
        self.groups = tuple(map(parse, groups))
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
        if self.op._schema.is_mutable:
            torch.library.register_torch_dispatch(
                self.op, FunctionalTensorMode, write_through_bases, lib=_LIBRARY
            )
        if backward is None:
            _LIBRARY.impl(name, self._without_derivative, "Autograd", with_keyset=True)
        else:
            torch.library.register_autograd(
                self.op, backward, setup_context=setup_context, lib=_LIBRARY
            )

    def call(self, *groups: Values) -> Any:
        flat: list[Any] = []
        for parameters, values in zip(self.groups, groups, strict=True):
            for parameter, value in zip(parameters, values, strict=True):
                flat.extend(parameter.encode(value))
        return self.op(*flat)

    def decode(self, flat: Values) -> list[Values]:
        values = iter(flat)
        return [tuple([each.decode(values) for each in group]) for group in self.groups]

    # torch's default would only warn, and leave the gradient out.
    def _without_derivative(self, keys: Any, *flat: Any) -> Any:
        EAGER.refuse_gradient(self.name, flat)
        with torch._C._AutoDispatchBelowAutograd():
            return self.op.redispatch(keys & torch._C._after_autograd_keyset, *flat)

    # One meta tensor sends the whole call here, where nothing is computed.
    def _require_all_meta_or_none(self, flat: Values) -> None:
        tensors = [
            (argument.name, tensor)
            for argument, value in zip(self.op._schema.arguments, flat, strict=True)
            for tensor in (value if isinstance(value, list) else [value])
            if isinstance(tensor, torch.Tensor)
        ]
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
        self, name: str, groups: Sequence[str], run: Function, fake: Function, **derivative: Any
    ) -> None:
        self.allocating = Operation(
            name, groups, "(Tensor, Tensor)", lambda *values: run(None, *values), fake, **derivative
        )
        self.writing = Operation(
            f"{name}_out",
            (*groups, "Tensor! out"),
            "Tensor",
            lambda *values: run(*values[-1], *values[:-1])[1],
            lambda *values: fake(*values[:-1])[1],
        )

    def call(self, out: Any, *groups: Values) -> tuple[Any, Any]:
        if out is not None:
            return out, self.writing.call(*groups, (out,))
        out, lse = self.allocating.call(*groups)
        return out, lse
