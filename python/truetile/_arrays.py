"""What the bindings need from an array library. Neither is imported before the caller has."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from truetile import _core
from truetile._config import settings
from truetile._dependencies import require_torch
from truetile._values import to_scalar
from truetile.errors import InvalidArgument, Unsupported

_SEEDS = 2**63 - 1


class Kind:
    """NumPy's arrays, and the interface of the other kinds."""

    is_torch = False
    is_traced = False
    exchange_api: object = None
    core: Any = _core  # or stand-ins for its functions
    autograd: Any = None  # differentiable stand-ins

    def __init__(self, library: Any, array_type: type) -> None:
        self.library = library
        self.type = array_type
        self.settings: Callable[[], _core.Settings | None] = settings.get

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        return self.library.empty(shape, like.dtype if dtype is None else self.dtype(dtype))

    def scalar(self, like: Any, number: float) -> Any:
        array = self.empty(like, (), "float32")
        array[...] = number
        return array

    def dtype(self, name: str) -> Any:
        """The dtype of this name, or uint8 in place of a narrow one that the library lacks."""
        import ml_dtypes

        return getattr(self.library, name, None) or getattr(ml_dtypes, name, self.library.uint8)

    def device(self, array: Any) -> Any:
        return "cpu"

    def move(self, array: Any, device: Any) -> Any:
        if str(device) != "cpu":
            raise InvalidArgument(f"device is {device!r}; NumPy arrays accept only 'cpu'")
        return array

    def stored(self, array: Any, dtype: str) -> Any:
        """The array's bits as a contiguous array of `dtype`, copied only if it has to be."""
        return self.library.asarray(array.view(self.dtype(dtype)), order="C")

    def on_cpu(self, values: Any, dtype: str) -> Any:
        return self.library.array(values, self.dtype(dtype))

    def dropout_seed(self, like: Any, dropout_p: Any) -> Any:
        """One random int64 beside `like`, or None without dropout. _core refuses a bad number."""
        number = dropout_p if type(dropout_p) is float else to_scalar("dropout_p", dropout_p)
        is_on = isinstance(number, (float, int)) and number > 0
        return self.draw_seed(like) if is_on else None

    def draw_seed(self, like: Any) -> Any:
        return self.library.random.randint(_SEEDS, size=1, dtype=self.library.int64)

    def may_autocast(self) -> bool:
        return False

    def autocast(self, arrays: Sequence[Any], *models: Any) -> Sequence[Any]:
        """Where autocast is on, give `arrays` the dtype of the first plain float among `models`.

        Those are the arrays that cannot be cast. Without one, the dtype is autocast's own.
        """
        return arrays

    def wants_gradient(self, arrays: Sequence[Any]) -> bool:
        return False

    def refuse_gradient(self, operation: str, arrays: Sequence[Any]) -> None:
        if self.wants_gradient(arrays):
            raise Unsupported(
                f"an argument requires grad, and {operation} has no derivative; "
                "call it under torch.no_grad(), or detach() the argument"
            )

    def mark_written(self, array: Any) -> None:
        """Note that the caller's array was changed in place."""

    def must_be_deterministic(self) -> bool:
        return False

    def direct(self) -> "Kind":
        """The kind with which _core reads these arrays itself, or refuses them."""
        return self


class TorchKind(Kind):
    is_torch = True

    def __init__(self, torch: Any, may_dispatch: bool = False) -> None:
        require_torch()
        from truetile import _autograd, _memory, _pytree  # noqa: F401  (they import torch)

        super().__init__(torch, torch.Tensor)
        self.may_dispatch = may_dispatch
        self.parameter_type = torch.nn.Parameter
        self.memory = _memory
        self.must_be_deterministic = torch._C._get_deterministic_algorithms  # type: ignore[method-assign]
        self.autograd = _autograd
        self.refuse_tangents = _autograd.refuse_tangents
        self.floats = (torch.float16, torch.bfloat16, torch.float32)
        self.may_autocast = torch._C._is_any_autocast_enabled  # type: ignore[method-assign]
        self.increment_version = torch.autograd.graph.increment_version
        self.is_grad_enabled = torch.is_grad_enabled
        self.forward_ad = torch.autograd.forward_ad
        self.exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
        if dtype is None:
            return like.new_empty(size=shape)  # by keyword, which torch parses faster
        return like.new_empty(size=shape, dtype=self.dtype(dtype))

    def scalar(self, like: Any, number: float) -> Any:
        return like.new_full((), number, dtype=self.library.float32)

    def dtype(self, name: str) -> Any:
        return getattr(self.library, name, self.library.uint8)

    def device(self, array: Any) -> Any:
        return array.device

    def move(self, array: Any, device: Any) -> Any:
        device = self.library.device(device)  # Tensor.to() would take a dtype too
        if array.dtype == self.dtype("float4_e2m1fn_x2"):  # which not every copy kernel knows
            return array.view(self.library.uint8).to(device).view(array.dtype)
        return array.to(device)

    def stored(self, array: Any, dtype: str) -> Any:
        return array.detach().view(self.dtype(dtype)).contiguous()

    def on_cpu(self, values: Any, dtype: str) -> Any:
        return self.library.tensor(values, dtype=self.dtype(dtype), device="cpu")

    def draw_seed(self, like: Any) -> Any:
        return self.library.randint(_SEEDS, (1,), device=like.device)

    def autocast(self, arrays: Sequence[Any], *models: Any) -> Sequence[Any]:
        first = arrays[0]
        device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else None
        if device is None or not self.library.is_autocast_enabled(device):
            return arrays
        dtypes = [model.dtype for model in models if self.is_float(model)]
        dtype = dtypes[0] if dtypes else self.library.get_autocast_dtype(device)
        return [self.cast(x, dtype) if self.is_float(x) and x.dtype != dtype else x for x in arrays]

    def cast(self, tensor: Any, dtype: Any) -> Any:
        """A view of freed storage stays as it is, for _core to refuse by its name."""
        is_plain = not (self.is_traced or self.memory.intercepts_ops(type(tensor)))
        return tensor if is_plain and self.memory.storage_shortfall(tensor) else tensor.to(dtype)

    def is_float(self, value: Any) -> bool:
        return isinstance(value, self.type) and value.dtype in self.floats  # type: ignore[attr-defined]

    def wants_gradient(self, arrays: Sequence[Any]) -> bool:
        if self.forward_ad._current_level >= 0:  # rarely, and looking for tangents is slow
            self.refuse_tangents(arrays)
        if self.is_grad_enabled():
            for array in arrays:
                if array is not None and getattr(array, "requires_grad", False):
                    return True
        return False

    def mark_written(self, array: Any) -> None:
        if not array.is_inference():
            self.increment_version(array)

    def direct(self) -> Kind:
        return TorchKind(self.library)

    # _core calls these two when an argument is no plain tensor.
    def resolve(self, name: str, tensor: Any, is_written: bool) -> Any:
        return self.memory.resolve(name, tensor, is_written, self.may_dispatch)

    def dispatch(self, function: str, *arguments: Any) -> Any:
        kind = _dispatched()
        return getattr(kind.core, function)(kind, *arguments)

    # These two serve versions of torch that lack the exchange API.
    def export(self, tensor: Any) -> object:
        if tensor.element_size() == 1:
            tensor = tensor.view(self.library.uint8)
        return self.library.utils.dlpack.to_dlpack(tensor.detach())

    def stream(self, tensor: Any) -> int:
        return int(self.library.cuda.current_stream(tensor.device).cuda_stream)


_kinds: dict[type, Kind] = {}


def kind_of(name: str, array: Any) -> Kind:
    torch: Any = sys.modules.get("torch")
    # This comes first so that compiled code does not depend on what _kinds holds.
    if isinstance(array, getattr(torch, "Tensor", ())) and (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()  # torch.jit.trace would record only the empty result
        or array.is_meta  # type: ignore[union-attr]
    ):
        return _dispatched()
    kind = _kinds.get(type(array))
    if kind is None:
        kind = _kinds[type(array)] = _find_kind(name, array)
    return kind


def _dispatched() -> Kind:
    """The kind of tensors that are traced, transformed, watched by a mode, or of a subclass."""
    from truetile.ops._stand_ins import KIND

    return KIND


def _find_kind(name: str, array: object) -> Kind:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(array, torch.Tensor):
        kind = TorchKind(torch, may_dispatch=True)
        return _dispatched() if kind.memory.intercepts_ops(type(array)) else kind
    if numpy is not None and isinstance(array, numpy.ndarray):
        return Kind(numpy, numpy.ndarray)
    raise InvalidArgument(
        f"{name} has type {type(array).__name__}; a torch.Tensor or a numpy.ndarray is accepted"
    )
