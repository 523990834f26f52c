"""What the bindings need from an array library. Neither is imported before the caller has."""

import sys
from collections.abc import Sequence
from typing import Any

from truetile.errors import InvalidArgument


class Kind:
    """NumPy's arrays, and the interface of the other kinds."""

    is_torch = False
    exchange_api: object = None
    autograd: Any = None  # differentiable stand-ins for the functions of _core

    def __init__(self, library: Any, array_type: type) -> None:
        self.library = library
        self.type = array_type

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        return self.library.empty(shape, dtype or like.dtype)

    def wants_gradient(self, arrays: Sequence[Any]) -> bool:
        return False

    def mark_written(self, array: Any) -> None:
        """Note that the caller's array was changed in place."""


class TorchKind(Kind):
    is_torch = True

    def __init__(self, torch: Any) -> None:
        from truetile import _autograd  # which imports torch

        super().__init__(torch, torch.Tensor)
        self.autograd = _autograd
        self.forward_ad = torch.autograd.forward_ad
        self.exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        if dtype is None:
            return like.new_empty(shape)
        return like.new_empty(shape, dtype=getattr(self.library, dtype))

    def wants_gradient(self, arrays: Sequence[Any]) -> bool:
        if self.forward_ad._current_level >= 0:  # rarely, and looking for tangents is slow
            self.autograd.refuse_tangents(arrays)
        if self.library.is_grad_enabled():
            for array in arrays:
                if array is not None and getattr(array, "requires_grad", False):
                    return True
        return False

    def mark_written(self, array: Any) -> None:
        if not array.is_inference():
            self.library.autograd.graph.increment_version(array)

    # These two serve versions of torch that lack the exchange API.
    def export(self, tensor: Any) -> object:
        return self.library.utils.dlpack.to_dlpack(tensor.detach())

    def stream(self, tensor: Any) -> int:
        return int(self.library.cuda.current_stream(tensor.device).cuda_stream)


_kinds: dict[type, Kind] = {}


def kind_of(name: str, array: object) -> Kind:
    kind = _kinds.get(type(array))
    if kind is None:
        kind = _kinds[type(array)] = _find_kind(name, array)
    return kind


def _find_kind(name: str, array: object) -> Kind:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(array, torch.Tensor):
        return TorchKind(torch)
    if numpy is not None and isinstance(array, numpy.ndarray):
        return Kind(numpy, numpy.ndarray)
    raise InvalidArgument(
        f"{name} has type {type(array).__name__}; a torch.Tensor or a numpy.ndarray is accepted"
    )
