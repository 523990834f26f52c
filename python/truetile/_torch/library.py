"""torch as an array library, and its tensors whose values do not simply lie in their memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _functorch

from truetile._arrays import SEEDS, Library
from truetile.errors import InvalidArgument

_ACCEPTED = "a dense tensor on the CPU or an NVIDIA GPU is accepted"


class TorchLibrary(Library):
    is_torch = True
    parameter_type = torch.nn.Parameter
    storage_type = torch.UntypedStorage
    exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    mark_written = staticmethod(torch._C._increment_version)  # which skips inference tensors
    must_be_deterministic = staticmethod(torch._C._get_deterministic_algorithms)

    def __init__(self) -> None:
        super().__init__(torch, torch.Tensor)

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        sizes: Any = shape or [()]  # torch parses separate integers faster than a list
        if dtype is None:
            return like.new_empty(*sizes)
        return like.new_empty(*sizes, dtype=getattr(torch, dtype, torch.uint8))

    def scalar(self, like: Any, number: float) -> Any:
        return like.new_full((), number, dtype=torch.float32)

    def dtype(self, name: str) -> Any:
        return getattr(torch, name, torch.uint8)

    def device(self, array: Any) -> Any:
        return array.device

    def move(self, array: Any, device: Any) -> Any:
        device = torch.device(device)  # Tensor.to() would take a dtype too
        if array.dtype == self.dtype("float4_e2m1fn_x2"):  # which not every copy kernel knows
            return array.view(torch.uint8).to(device).view(array.dtype)
        return array.to(device)

    def stays_on_kind(self, array: Any, device: Any) -> bool:
        return bool(torch.device(device).type == array.device.type)

    def stored(self, name: str, array: Any, dtype: str) -> Any:
        array = waited_for(array)
        require_storage(name, array)
        return array.detach().view(self.dtype(dtype)).contiguous()

    def require_memory(self, name: str, array: Any) -> None:
        require_storage(name, array)

    def on_cpu(self, values: Any, dtype: str) -> Any:
        return torch.tensor(values, dtype=self.dtype(dtype), device="cpu")

    def draw_seed(self, like: Any) -> Any:
        return torch.randint(SEEDS, (1,), device=like.device)

    def resolve(
        self, name: str, tensor: Any, is_written: bool, may_dispatch: bool
    ) -> torch.Tensor | None:
        """A tensor with the same values in its memory, or None if it takes the dispatcher.

        The bindings recognise a plain tensor themselves, and bring any other here.
        """
        tensor = waited_for(tensor)
        if may_dispatch and (intercepts_ops(type(tensor)) or is_transformed(tensor)):
            return None
        if tensor._is_zerotensor() and not is_written:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if reason := why_no_memory(tensor):
            raise InvalidArgument(f"{name} exposes no memory ({reason}); {_ACCEPTED}")
        if tensor.is_neg() and is_written:
            raise InvalidArgument(
                f"{name} is a lazily negated view, and is written; a plain tensor is accepted"
            )
        if tensor.is_neg() and tensor.itemsize == 1:  # torch cannot negate the narrow floats
            raise InvalidArgument(f"{name} is a lazily negated view; a plain tensor is accepted")
        return tensor.resolve_neg()

    # These two serve versions of torch that lack the exchange API.
    def export(self, tensor: Any) -> object:
        if tensor.element_size() == 1:
            tensor = tensor.view(torch.uint8)
        return torch.utils.dlpack.to_dlpack(tensor.detach())

    def stream(self, tensor: Any) -> int:
        return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def waited_for(tensor: Any) -> Any:
    """The plain tensor in the result of a functional collective."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def intercepts_ops(tensor_type: Any) -> bool:
    """Whether this subclass decides what an op means for it. Parameter does not."""
    return tensor_type is not torch.Tensor and (
        tensor_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or tensor_type.__torch_function__ is not torch._C._disabled_torch_function_impl
    )


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether vmap, grad or functionalize has wrapped it."""
    return bool(
        _functorch.is_functorch_wrapped_tensor(tensor)
        or _functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
    )


def why_no_memory(tensor: torch.Tensor) -> str | None:
    if tensor.is_nested:
        return "it is nested"
    if tensor.layout != torch.strided:
        return f"its layout is {tensor.layout}"
    if is_transformed(tensor):
        return "a function transform has wrapped it"
    if tensor.untyped_storage().device.type == "meta":
        return "it is on meta" if tensor.is_meta else "it is fake"
    if shortfall := storage_shortfall(tensor):
        return shortfall
    if tensor.numel() and tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize):
        return f"it is a {'zero tensor' if tensor._is_zerotensor() else type(tensor).__name__}"
    return None


def require_storage(name: str, tensor: torch.Tensor) -> None:
    """For a tensor that torch computes with before _core has checked it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or intercepts_ops(type(tensor)):
        return
    if shortfall := storage_shortfall(tensor):
        raise InvalidArgument(f"{name} exposes no memory ({shortfall}); {_ACCEPTED}")


def storage_shortfall(tensor: torch.Tensor) -> str | None:
    """Says so if the storage was freed or shrunk under this view. torch's own ops may crash."""
    if tensor.is_nested or not torch._C._has_storage(tensor) or not tensor.numel():
        return None
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    held = tensor.untyped_storage().nbytes()
    if held >= needed:
        return None
    return f"its storage was freed or shrunk to {held} bytes, and it needs {needed}"
