"""Keeps views out of the arguments that a compiled op writes.

torch rebuilds such a view from its base. In 2.11 it lands in the wrong place, without an error,
when its offset is symbolic or its base is itself a slice, as one layer of a pool is. So the op gets
the base, and takes the view itself when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base


def write_through_bases(
    mode: Any, op: Any, types: Any, arguments: Sequence[Any], keywords: Any
) -> Any:
    """Runs in place of torch's functionalisation of `op`, and then hands over to it."""
    if not _rebuilds_views(mode):
        return _write_through_copies(mode, op, types, arguments, keywords)
    flat = list(arguments)
    for index, declared in enumerate(op._schema.arguments):
        if declared.alias_info is not None and (base := get_base(flat[index])) is not None:
            view = take_view(*flat[index : index + 3])
            # Backwards, since inductor gets a bare storage_offset() wrong, but not a difference.
            back = _start(base, view.dtype) - view.storage_offset()
            flat[index : index + 3] = base, [back, *view.shape, *view.stride()], view.dtype
    return mode.__torch_dispatch__(op, types, tuple(flat), keywords)


def _rebuilds_views(mode: Any) -> bool:
    """Only version 2 of auto_functionalize does. torch 2.5 and older exports use version 1."""
    from torch import _export
    from torch._inductor import config

    export_config = getattr(_export, "config", None)
    for_export = getattr(export_config, "enable_auto_functionalized_v2_for_export", None)
    is_exporting = mode.export if for_export is None else torch.compiler.is_exporting()
    return bool(for_export if is_exporting else config.enable_auto_functionalized_v2)


def _write_through_copies(
    mode: Any, op: Any, types: Any, arguments: Sequence[Any], keywords: Any
) -> Any:
    """Version 1 copies what is written, and inductor misplaces its copy of a tensor at an offset.

    Bases are no way out: given the same one twice, it keeps only one of the writes.
    """
    flat = list(arguments)
    declared = op._schema.arguments
    moved = [i for i, x in enumerate(flat) if declared[i].alias_info and x.storage_offset() != 0]
    with mode:
        for index in moved:  # with a spare element, or inductor would drop the copy as needless
            tensor = flat[index]
            padded = torch.cat([tensor.flatten(), tensor.new_zeros(1)])
            flat[index] = padded[:-1].view(tensor.shape)
    results = mode.__torch_dispatch__(op, types, tuple(flat), keywords)
    with mode:
        for index in moved:
            arguments[index].copy_(flat[index])
    return results


def take_view(base: torch.Tensor, view: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None:
        return base
    back, axes = view[0], len(view) // 2
    typed = base if dtype == base.dtype else base.view(dtype)
    return typed.as_strided(view[1 : axes + 1], view[axes + 1 :], _start(base, dtype) - back)


def _start(base: torch.Tensor, dtype: torch.dtype) -> int:
    start: int = base.storage_offset() * base.element_size() // dtype.itemsize
    return start
