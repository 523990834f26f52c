"""Registers a method of _core.Operations as a torch op."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from truetile._torch import batching, flops
from truetile._torch.autograd import Call, Forward
from truetile._torch.backend import TorchBackend
from truetile._torch.flops import Formula
from truetile._torch.library import intercepts_ops
from truetile._torch.parameters import TYPES, Parameter, Values
from truetile._torch.views import with_every_base, write_through_bases, written_by
from truetile.errors import Error, InvalidArgument, Unsupported

Function = Callable[..., Any]
Fields = Mapping[str, str]  # the type of each keyword

EAGER = TorchBackend()  # of the tensors that reach a kernel

_LIBRARY = torch.library.Library("truetile", "DEF")

# With exact strides, inductor passes the layouts that eager code would, and caches as they lie.
_TAGS = (
    torch.Tag.pt2_compliant_tag,
    getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order),
)


class Operation:
    """An op whose flat arguments stand for keywords. Exported programs hold its schema, so that
    must not change.

    `run` computes the results from the keywords, and `fake` gives their shapes from a namespace of
    them. When a gradient is wanted, `differentiate` serves: it takes the keywords, and a function
    that runs the op below autograd. Without it the op raises, where torch's would only warn.
    """

    def __init__(
        self,
        name: str,
        fields: Fields,
        returns: str,
        run: Function,
        fake: Function,
        *,
        differentiate: Callable[[Call, Forward], Any] | None = None,
        count: Formula | None = None,
        vmap: batching.Rule = batching.one_by_one,
    ) -> None:
        self.name = name
        self.parameters = [Parameter(key, type) for key, type in fields.items() if type in TYPES]
        self._differentiate = differentiate
        arguments = ", ".join(each.declaration for each in self.parameters)
        _LIBRARY.define(f"{name}({arguments}) -> {returns}", tags=_TAGS)
        self.op = getattr(torch.ops.truetile, name).default

        def kernel(*flat: Any) -> Any:
            return run(**self.decode(flat))

        def fake_kernel(*flat: Any) -> Any:
            self._require_all_meta_or_none(flat)
            return fake(SimpleNamespace(**self.decode(flat)))

        torch.library.register_kernel(self.op, None, kernel, lib=_LIBRARY)
        torch.library.register_fake(self.op, fake_kernel, lib=_LIBRARY)
        # After a graph break, Dynamo would try to compile these.
        batched = torch._disable_dynamo(lambda *flat: batching.kernel(self.op, vmap, flat))
        _LIBRARY.impl(name, batched, "FuncTorchBatched")
        autograd = torch._disable_dynamo(lambda keys, *flat: self._autograd(keys, flat))
        _LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
        if count is not None:
            flops.register(self.op, count, _LIBRARY)
        self._written = written_by(self.op)
        if self._written:
            marking = torch._disable_dynamo(lambda keys, *flat: self._mark_written(keys, flat))
            _LIBRARY.impl(name, marking, "ADInplaceOrView", with_keyset=True)
            torch.library.register_torch_dispatch(
                self.op, FunctionalTensorMode, write_through_bases, lib=_LIBRARY
            )
            # _core knows these. torch's fallback would return the written argument as the result.
            for key in ("Negative", "ZeroTensor"):
                _LIBRARY.impl(name, torch.library.fallthrough_kernel, key)

    def call(self, call: Call) -> Any:
        """Keywords that the op lacks are ignored, and those that are missing are None."""
        flat: list[Any] = []
        for parameter in self.parameters:
            flat.extend(parameter.encode(call.get(parameter.name)))
        if torch.compiler.is_dynamo_compiling():
            return self.op(*flat)
        try:
            return self.op(*flat)
        except (AssertionError, NotImplementedError, TypeError) as error:
            if not isinstance(error, Error):
                self._blame_a_subclass(flat, error)
            raise

    def decode(self, flat: Values) -> Call:
        values = iter(with_every_base(flat, self._written))
        return {parameter.name: parameter.decode(values) for parameter in self.parameters}

    def _autograd(self, keys: Any, flat: Values) -> Any:
        def compute() -> Any:
            if self._written:  # directly, to save a pass through the dispatcher
                return self._mark_written(keys, flat)
            with torch._C._AutoDispatchBelowAutograd():
                return self.op.redispatch(keys & torch._C._after_autograd_keyset, *flat)

        def forward() -> Any:
            # A node has turned both off, which would hide the op from any outer transform.
            with torch.enable_grad(), _set_fwd_grad_enabled(True):
                results = compute()
            return results if isinstance(results, torch.Tensor) else tuple(results)

        tensors = [tensor for _, tensor in self._named_tensors(flat)]
        if not EAGER.wants_gradient(tensors):
            return compute()
        if self._differentiate is None:
            return EAGER.refuse_gradient(self.name, tensors)
        with enable_single_level_autograd_function():
            return self._differentiate(self.decode(flat), forward)

    def _mark_written(self, keys: Any, flat: Values) -> Any:
        """_core reaches only the innermost tensor, and autograd may have saved what wraps it."""
        with torch._C._AutoDispatchBelowADInplaceOrView():
            results = self.op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *flat)
        EAGER.library.mark_written([flat[index] for index in self._written])
        return results

    def _named_tensors(self, flat: Sequence[Any]) -> list[tuple[str, torch.Tensor]]:
        return [
            (argument.name, tensor)
            for argument, value in zip(self.op._schema.arguments, flat, strict=True)
            for tensor in (value if isinstance(value, list) else [value])
            if isinstance(tensor, torch.Tensor)
        ]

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

    The second, whose name ends in _out, takes `out` last, writes it and returns the LSE.
    """

    def __init__(
        self, name: str, fields: Fields, run: Function, fake: Function, count: Formula, **rules: Any
    ) -> None:
        """`rules` are for the first op."""
        run = partial(run, return_lse=True)
        self.allocating = Operation(
            name, fields, "(Tensor, Tensor)", run, fake, count=count, **rules
        )
        self.writing = Operation(
            f"{name}_out",
            {**fields, "out": "Tensor!"},
            "Tensor",
            lambda **call: run(**call)[1],
            lambda call: fake(call)[1],
            count=count,
        )

    def call(self, call: Call) -> Any:
        if call.get("out") is None:
            return self.allocating.call(call)
        return call["out"], self.writing.call(call)
