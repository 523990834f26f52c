"""Chooses the backend of a call, by its first array and by what torch is doing."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from truetile._arrays import Library
from truetile._backend import Backend
from truetile._dependencies import require_torch
from truetile.errors import InvalidArgument

Function = TypeVar("Function", bound=Callable[..., Any])

EXPLAINABLE: dict[str, Callable[..., Any]] = {}
_backends: dict[type, Backend] = {}


def explainable(function: Function) -> Function:
    """Lets tt.explain take a public function, whose parameters are its operation's fields."""
    EXPLAINABLE[function.__name__] = function
    return function


def backend_of(name: str, array: Any) -> Backend:
    torch: Any = sys.modules.get("torch")
    # This comes first so that compiled code does not depend on what _backends holds.
    if isinstance(array, getattr(torch, "Tensor", ())) and (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()  # torch.jit.trace would record only the empty result
        or array.is_meta  # type: ignore[union-attr]
    ):
        return _traced()
    backend = _backends.get(type(array))
    if backend is None:
        backend = _backends[type(array)] = _find_backend(name, array)
    return backend


def _traced() -> Backend:
    """For tensors that are traced, transformed, watched by a mode, or of a subclass."""
    from truetile.ops import _BACKEND

    return _BACKEND


def _fall_back(name: str, call: dict[str, Any]) -> Any:
    return getattr(_traced().ops, name)(**call)


def _find_backend(name: str, array: object) -> Backend:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(array, torch.Tensor):
        require_torch()
        from truetile._torch.autograd import Eager
        from truetile._torch.backend import TorchBackend
        from truetile._torch.library import intercepts_ops

        if intercepts_ops(type(array)):
            return _traced()
        backend = TorchBackend(_fall_back)
        backend.autograd = Eager(backend.ops, backend_of)
        return backend
    if numpy is not None and isinstance(array, numpy.ndarray):
        return Backend(Library(numpy, numpy.ndarray))
    raise InvalidArgument(
        f"{name} has type {type(array).__name__}; a torch.Tensor or a numpy.ndarray is accepted"
    )
