"""Masks from the lists of blocks that FlexAttention and FlashAttention-4 take."""

from collections import OrderedDict
from collections.abc import Sequence
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import truetile as tt
from truetile._torch.grid import MaskFunction, on_grid
from truetile.compat._arguments import require_axes

Lists = tuple[Any, Any]  # how many blocks each row of blocks has, and which; or None and None

_KEPT = 8  # masks, of the latest calls
_kept: OrderedDict[Any, tuple[tt.Mask, list[Tensor]]] = OrderedDict()
_lock = Lock()


def mask_of(
    name: str,
    partial: Lists,
    full: Lists,
    block_size: Sequence[int],
    mask_mod: MaskFunction | None,
    q: Tensor,
    keys: int,
) -> tt.Mask:
    """Full blocks are visible, and in partial ones `mask_mod` decides. q is truetile's.

    Every layer passes the same lists, so the mask is kept until anything that it came from changes.
    """
    batch, queries, heads, _ = q.shape
    for counts, indices in (partial, full):
        if counts is not None or indices is not None:
            _require_lists(name, counts, indices, q, block_size[0])

    def build() -> tt.Mask:
        columns = -(-keys // block_size[1])
        some, whole = (_listed(*lists, columns) for lists in (partial, full))

        def visible(b: Any, h: Any, query: Any, key: Any) -> Any:
            def has(blocks: Any) -> Any:
                own = [
                    index if size > 1 else 0
                    for index, size in zip((b, h), blocks.shape, strict=False)
                ]
                return blocks[own[0], own[1], query // block_size[0], key // block_size[1]]

            shown = has(some) if mask_mod is None else has(some) & mask_mod(b, h, query, key)
            return shown if whole is None else shown | has(whole)

        return tt.Mask.from_function(visible, batch, heads, queries, keys, device=q.device)

    if torch.compiler.is_compiling() or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return build()
    sources = _Sources([each for each in (*partial, *full) if each is not None])
    if mask_mod is not None:
        sources.watch(mask_mod, q.device)
    if any(tensor.is_inference() or is_fake(tensor) for tensor in sources.tensors):
        return build()  # writes to these leave no trace
    stream = torch.cuda.current_stream(q.device) if q.is_cuda else None
    identity = (q.shape[:3], keys, tuple(block_size), full[0] is None, stream, sources.identity())
    with _lock:
        found = _kept.pop(identity, None)
    # The tensors are kept too, so that no other takes their ids.
    found = found or (build(), sources.tensors)
    with _lock:
        _kept[identity] = found
        if len(_kept) > _KEPT:
            _kept.popitem(last=False)
    return found[0]


def _require_lists(name: str, counts: Any, indices: Any, q: Tensor, rows: int) -> None:
    require_axes(name, indices, ("batch", "heads", "query_blocks", "key_blocks"))
    require_axes(name, counts, tuple(indices.shape[:3]))
    wanted = (q.shape[0], q.shape[2], -(-q.shape[1] // rows))
    fits = counts.shape[0] in (1, wanted[0]) and counts.shape[1] in (1, wanted[1])
    if not fits or counts.shape[2] != wanted[2] or indices.is_floating_point():
        raise tt.InvalidArgument(
            f"{name} has {indices.dtype} lists for {tuple(counts.shape)} rows of blocks; integers "
            f"for (batch or 1, heads or 1, query_blocks) = {wanted} are accepted"
        )
    if counts.device != q.device or indices.device != q.device:
        raise tt.InvalidArgument(f"{name} is on {indices.device}; it must be on {q.device}, like q")


def _listed(counts: Any, indices: Any, columns: int) -> Any:
    """(batch, heads, rows, columns + 1), true at the listed blocks. The last takes the rest."""
    if counts is None:
        return None
    used = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
    places = torch.where(used & (indices >= 0) & (indices < columns), indices, columns)
    return used.new_zeros(*counts.shape, columns + 1).scatter(3, places.long(), True)


class _Sources(TorchDispatchMode):  # type: ignore[misc]
    """All that decides a function's results: the ops that it runs, and what it gives them."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors
        self._steps: list[Any] = []
        self._made: list[Tensor] = []

    def watch(self, mask_mod: MaskFunction, device: Any) -> None:
        with self:
            on_grid(mask_mod, *torch.zeros(4, 1, dtype=torch.int64, device=device))

    def identity(self) -> Any:
        return tuple(self._steps), tuple((id(x), x.data_ptr(), x._version) for x in self.tensors)

    def __torch_dispatch__(
        self, op: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        self._steps.append((op, *map(self._name, pytree.tree_leaves((arguments, named)))))
        results = op(*arguments, **(named or {}))
        self._made += [x for x in pytree.tree_leaves(results) if isinstance(x, Tensor)]
        return results

    def _name(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return type(value), value
        for place, made in enumerate(self._made):
            if made is value:
                return place
        self.tensors.append(value)
        return -len(self.tensors)
