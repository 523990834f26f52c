"""Evaluates FlexAttention's mask functions, which are written for one position."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch._functorch.vmap import _add_batch_dim, _remove_batch_dim, vmap_increment_nesting
from torch.overrides import TorchFunctionMode

from truetile.errors import InvalidArgument

MaskFunction = Callable[[Any, Any, Any, Any], Any]

_CHUNK = 2**22  # positions in the first, for each of which a function may hold some tens of bytes
_CHUNK_BYTES = 3 * 2**26  # that it may hold in each later chunk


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


class _Watch(TorchFunctionMode):  # type: ignore[misc]
    """Finds the most bytes that results hold at once beneath vmap, and whether any is indexed."""

    held = peak = 0
    indexes = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = whole = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            while torch._C._functorch.is_batchedtensor(whole):
                whole = torch._C._functorch.get_unwrapped(whole)
            self._count(whole.nbytes)
            if function is torch.ops.aten.index:
                self.indexes = True
                if (count := len(arguments[1])) > 1:  # CUDA copies each at the result's size
                    self.peak = max(self.peak, self.held + 8 * count * whole.numel())
            weakref.finalize(result, self._count, -whole.nbytes)
        return result

    def _count(self, change: int) -> None:
        self.held += change
        self.peak = max(self.peak, self.held)


def _is_position(index: Any) -> bool:
    return type(index) is int or (torch.is_tensor(index) and index.dtype != torch.bool)


def on_grid(mask_mod: MaskFunction, *indices: Any) -> Any:
    """Its value at every combination of four vectors. An axis that it ignores has stride 0."""
    if not torch.compiler.is_compiling():
        with _IndexByTensor():
            return _mapped(mask_mod, indices)

    def checked(*position: Any) -> Any:
        return _checked(mask_mod(*position), indices[0].device)

    mapped: Callable[..., Any] = checked
    for axis in (3, 2, 1, 0):
        mapped = torch.vmap(mapped, tuple([0 if each == axis else None for each in range(4)]))
    with _IndexByTensor():
        return mapped(*[index.clone() for index in indices])


def in_chunks(
    mask_mod: MaskFunction, indices: Sequence[Any], pack: Callable[[Any], Any]
) -> list[Any]:
    """Packs on_grid() for some queries at a time. The first chunk shows what the others need."""
    if torch.compiler.is_compiling():  # compiled code holds nothing but the result
        return [pack(on_grid(mask_mod, *indices))]
    b, h, q, k = indices
    positions = len(b) * len(h) * len(k)
    rows = max(_CHUNK // positions, 1)
    with _Watch() as seen:
        first = on_grid(mask_mod, b, h, q[:rows], k)
    chunks = [pack(first)]
    del first
    step = max(rows * _CHUNK_BYTES // max(seen.peak, rows * positions), 1)
    with _IndexByTensor() if seen.indexes else nullcontext():
        for row in range(rows, len(q), step):
            chunks.append(pack(_mapped(mask_mod, (b, h, q[row : row + step], k))))
    return chunks


def _mapped(mask_mod: MaskFunction, indices: Sequence[Any]) -> Any:
    """Nested vmaps, without the checks of torch.vmap, which take longer than the GPU's work."""
    with ExitStack() as nesting:
        arguments, levels = [], []
        for index in map(torch.clone, indices):  # the function may change them
            level = None
            if len(index) != 1:
                level = nesting.enter_context(vmap_increment_nesting(len(index), "error"))
            arguments.append(index.squeeze(0) if level is None else _add_batch_dim(index, 0, level))
            levels.append(level)
        visible = _checked(mask_mod(*arguments), indices[0].device)
        for index, level in zip(indices[::-1], levels[::-1], strict=True):
            visible = (
                visible.unsqueeze(0)
                if level is None
                else _remove_batch_dim(visible, level, len(index), 0)
            )
    return visible


def _checked(visible: Any, device: Any) -> Any:
    if isinstance(visible, bool):
        return torch.full((), visible, device=device)
    if not isinstance(visible, torch.Tensor) or visible.dtype != torch.bool or visible.ndim:
        found = getattr(visible, "dtype", type(visible).__name__)
        raise InvalidArgument(
            f"mask_mod returned {found} of shape {tuple(getattr(visible, 'shape', ()))}; "
            "one bool for each position is accepted"
        )
    return visible
