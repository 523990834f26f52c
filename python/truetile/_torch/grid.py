"""Evaluates FlexAttention's mask functions, which are written for one position."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from truetile.errors import InvalidArgument

MaskFunction = Callable[[Any, Any, Any, Any], Any]

_CHUNK = 2**23  # positions at a time, for each of which a function may hold some tens of bytes
_CHUNK_BYTES = 3 * 2**26  # up to which a leaner function gets more


class _IndexByTensor(TorchFunctionMode):  # type: ignore[misc]
    """torch would read the number in an index of one element, which vmap forbids."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.__getitem__:
            table, index = arguments
            indices = index if isinstance(index, tuple) else (index,)
            if all(_is_position(each) for each in indices):
                positions = [
                    each if torch.is_tensor(each) else torch.full((), each, device=table.device)
                    for each in indices
                ]
                return torch.ops.aten.index(table, positions)
        return function(*arguments, **(keywords or {}))


class _CountBytes(TorchFunctionMode):  # type: ignore[misc]
    """Finds the most that results hold at once, as they lie in memory beneath vmap."""

    held = peak = 0

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = whole = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            while torch._C._functorch.is_batchedtensor(whole):
                whole = torch._C._functorch.get_unwrapped(whole)
            self._count(whole.nbytes)
            weakref.finalize(result, self._count, -whole.nbytes)
        return result

    def _count(self, change: int) -> None:
        self.held += change
        self.peak = max(self.peak, self.held)


def _is_position(index: Any) -> bool:
    return type(index) is int or (torch.is_tensor(index) and index.dtype != torch.bool)


def on_grid(mask_mod: MaskFunction, *indices: Any) -> Any:
    """Its value at every combination of four vectors. An axis that it ignores has stride 0."""

    def checked(b: Any, h: Any, q: Any, k: Any) -> Any:
        visible = mask_mod(b, h, q, k)
        if isinstance(visible, bool):
            return torch.full((), visible, device=k.device)
        if not isinstance(visible, torch.Tensor) or visible.dtype != torch.bool or visible.ndim:
            found = getattr(visible, "dtype", type(visible).__name__)
            raise InvalidArgument(
                f"mask_mod returned {found} of shape {tuple(getattr(visible, 'shape', ()))}; "
                "one bool for each position is accepted"
            )
        return visible

    # Each vmap costs the host time on every operation.
    single = [axis for axis in (0, 1) if len(indices[axis]) == 1]
    mapped: Callable[..., Any] = checked
    for axis in (3, 2, 1, 0):
        if axis not in single:
            mapped = torch.vmap(mapped, tuple([0 if each == axis else None for each in range(4)]))
    arguments = [x[0] if axis in single else x for axis, x in enumerate(indices)]
    with _IndexByTensor():
        visible = mapped(*arguments)
    for axis in single:
        visible = visible.unsqueeze(axis)
    return visible


def in_chunks(mask_mod: MaskFunction, b: Any, h: Any, q: Any, k: Any) -> Iterator[Any]:
    """on_grid() for some queries at a time. The first chunk shows how large the others may be."""
    if torch.compiler.is_compiling():  # compiled code holds nothing but the result
        yield on_grid(mask_mod, b, h, q, k)
        return
    rows = max(_CHUNK // (len(b) * len(h) * len(k)), 1)
    with _CountBytes() as made:
        first = on_grid(mask_mod, b, h, q[:rows], k)
    yield first
    step = max(rows * _CHUNK_BYTES // max(made.peak, first.numel()), rows)
    for row in range(rows, len(q), step):
        yield on_grid(mask_mod, b, h, q[row : row + step], k)
