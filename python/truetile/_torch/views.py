"""Keeps views out of the arguments that a compiled op writes.

torch rebuilds such a view from its base. In 2.11 it lands in the wrong place, without an error,
when its offset is symbolic or its base is itself a slice, as one layer of a pool is. So the op gets
the base, and takes the view itself when it runs. Where torch would mishandle the base as well, the
op writes a copy, and torch's own copy_ puts that back.
"""

from collections.abc import Sequence
from itertools import combinations
from operator import getitem
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


def write_through_bases(
    mode: Any, op: Any, types: Any, arguments: Sequence[Any], keywords: Any
) -> Any:
    """Runs in place of torch's functionalisation of `op`, and then hands over to it."""
    written = written_by(op)
    flat = with_every_base(arguments, written)
    if rebuilds := _rebuilds_views(mode):
        bases = [_base(flat[index]) for index in written]
        copied = [index for n, index in enumerate(written) if not _is_sound(bases, n)]
    else:
        # Version 1 always copies what is written, so it misplaces any tensor at an offset. Bases
        # are no way out: given the same one twice, it keeps only one of the writes.
        copied = [index for index in written if flat[index].storage_offset() != 0]
    copies = []
    with mode:
        for index in written:
            view = take_view(*flat[index : index + 3])
            if index in copied:  # with a spare element, or inductor would drop it as needless
                base = torch.cat([view.flatten(), view.new_zeros(1)])
                copies.append((view, copy := base[:-1].view(view.shape)))
                flat[index : index + 3] = base, [0, *view.shape, *copy.stride()], view.dtype
            elif rebuilds and (base := get_base(flat[index])) is not None:
                # Backwards: inductor gets a bare storage_offset() wrong, but not a difference.
                back = _start(base, view.dtype) - view.storage_offset()
                flat[index : index + 3] = base, [back, *view.shape, *view.stride()], view.dtype
        # Inductor computes an intermediate anew for each argument that it is, and keeps the writes
        # to only one. So a base is passed once, and a later view ends with its place.
        for first, index in combinations(written, 2):
            if flat[index] is flat[first] and flat[index + 2] is not None:
                flat[index : index + 2] = flat[first].new_empty(1), [*flat[index + 1], first]
    results = mode.__torch_dispatch__(op, types, tuple(flat), keywords)
    with mode:
        for view, copy in copies:
            view.copy_(copy)
    return results


def written_by(op: Any) -> list[int]:
    return [index for index, declared in enumerate(op._schema.arguments) if declared.alias_info]


def with_every_base(arguments: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """Puts back the bases that were passed only once."""
    flat = list(arguments)
    for index in written:
        if (view := flat[index + 1]) and len(view) % 2 == 0:
            flat[index : index + 2] = flat[view[-1]], view[:-1]
    return flat


def _base(tensor: torch.Tensor) -> Any:
    return tensor if (base := get_base(tensor)) is None else base


def _traced(base: Any) -> Any:
    """The fake tensor that stands for its present value in the graph."""
    torch._sync(base)
    return torch._from_functional_tensor(base.elem)


def _is_sound(bases: Sequence[Any], index: int) -> bool:
    """Whether torch can be trusted with a write through this one of an op's bases."""
    # Each detach() of a buffer is a base of its own, and writing one back undoes the others.
    if any(a is not b and torch._C._is_alias_of(a, b) for a, b in combinations(bases, 2)):
        return False
    base, traced = bases[index], _traced(bases[index])
    # After one of torch's in-place ops, the graph may hold it at another offset or strides.
    layouts = [(each.storage_offset(), *each.stride()) for each in (base, traced)]
    if not statically_known_true(sym_eq(*layouts)):
        return False
    if base.storage_offset() == 0:
        return True
    # Inductor's copy of an input at an offset holds the wrong elements, so it must make none. It
    # makes one of an op's second base in a storage, and of one whose reader it moves past the op.
    earlier = [_traced(each) for each in bases[:index] if each is not base]
    return not any(torch._C._is_alias_of(traced, each) for each in earlier) and _is_new(traced)


def _is_new(traced: torch.Tensor) -> bool:
    """Whether it is an input of the graph that nothing has read or written yet."""
    if (tracing := get_proxy_mode()) is None:  # the pass that only collects metadata
        return True
    slot = get_proxy_slot(traced, tracing.tracer, None)
    node = slot and slot.proxy.node
    return node is not None and node.op == "placeholder" and not _is_read(node)


def _is_read(node: torch.fx.Node) -> bool:
    def reads(user: torch.fx.Node) -> bool:
        if user.target is getitem or getattr(user.target, "is_view", False):
            return _is_read(user)
        return not isinstance(user.meta.get("val"), (int, torch.SymInt))

    return any(map(reads, node.users))


def _rebuilds_views(mode: Any) -> bool:
    """Only version 2 of auto_functionalize does. torch 2.5 and older exports use version 1."""
    from torch import _export
    from torch._inductor import config

    export_config = getattr(_export, "config", None)
    for_export = getattr(export_config, "enable_auto_functionalized_v2_for_export", None)
    is_exporting = mode.export if for_export is None else torch.compiler.is_exporting()
    return bool(for_export if is_exporting else config.enable_auto_functionalized_v2)


def take_view(base: torch.Tensor, view: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None:
        return base
    back, axes = view[0], len(view) // 2
    typed = base if dtype == base.dtype else base.view(dtype)
    return typed.as_strided(view[1 : axes + 1], view[axes + 1 :], _start(base, dtype) - back)


def _start(base: torch.Tensor, dtype: torch.dtype) -> int:
    start: int = base.storage_offset() * base.element_size() // dtype.itemsize
    return start
