"""The few operations that NumPy and torch spell differently. The references run on either."""

import importlib
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import truetile as tt

DTYPES: dict[str, Any] = {
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "float32": np.float32,
}

FP8 = "float8_e4m3fn"


def find_torch() -> ModuleType | None:
    try:
        return importlib.import_module("torch")
    except ImportError:
        return None


def as_torch(array: Any) -> Any:
    import torch

    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else importlib.import_module("torch")


def cast(array: Any, dtype: str) -> Any:
    if isinstance(array, np.ndarray):
        return array.astype(DTYPES.get(dtype, dtype), copy=False)
    return array.to(getattr(library_of(array), dtype))


def store(array: Any, dtype: str) -> Any:
    """Round to `dtype`. Narrow values come back as float32, in which matrix units sum."""
    return cast(cast(array, dtype), "float64" if dtype == "float64" else "float32")


def arange(count: int, like: Any) -> Any:
    if isinstance(like, np.ndarray):
        return np.arange(count)
    return library_of(like).arange(count, device=like.device)


def beside(array: NDArray[Any], like: Any) -> Any:
    """The array in the library of `like`, and on its device."""
    if isinstance(like, np.ndarray):
        return array
    return library_of(like).as_tensor(array, device=like.device)


def on_host(array: Any) -> NDArray[Any]:
    return np.asarray(array if isinstance(array, np.ndarray) else array.cpu())


def as_bytes(array: Any) -> Any:
    return array.view(library_of(array).uint8)


def contiguous(array: Any) -> Any:
    return array.flatten().reshape(array.shape)


def join(arrays: list[Any]) -> Any:
    """All the elements, as one float64 vector."""
    flat = library_of(arrays[0]).concatenate([array.flatten() for array in arrays])
    return cast(flat, "float64")


def largest(array: Any) -> float:
    """The largest magnitude; NaN if there is one."""
    return 0.0 if 0 in array.shape else float(abs(array).max())


def same(first: Any, second: Any) -> bool:
    return bool((first == second).all())


def parts_of(operand: Any) -> tuple[Any, ...]:
    return (operand.data, operand.scales) if isinstance(operand, tt.BlockScaled) else (operand,)


def stored_bytes(operand: Any) -> int:
    return sum(part.nbytes for part in parts_of(operand))
