"""Evaluates FlexAttention's mask functions, which are written for one position."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from truetile.errors import InvalidArgument

MaskFunction = Callable[[Any, Any, Any, Any], Any]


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

    mapped: Callable[..., Any] = checked
    for axis in (3, 2, 1, 0):
        mapped = torch.vmap(mapped, tuple([0 if each == axis else None for each in range(4)]))
    with _IndexByTensor():
        return mapped(*indices)
