from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from truetile._arrays import Library
from truetile._dispatch import backend_of
from truetile._mask_parts import ENTRY_WORDS, MASK_SIDE, MaskParts
from truetile._values import to_scalar
from truetile.errors import InvalidArgument


class Mask:
    """Which keys each query sees, for `attention(..., mask=)`. Build it once, for all layers.

    Its axes are (batch, heads, queries, keys), and one of size 1 is broadcast. It is built on the
    device without waiting for it, and is a copy: later changes to its source do not reach it.
    """

    def __init__(self, parts: MaskParts) -> None:
        """Use `from_tensor`, `from_intervals` or `from_function`."""
        self._parts = parts

    @classmethod
    def from_tensor(cls, visible: Any) -> Mask:
        """From a bool tensor that broadcasts to (batch, heads, queries, keys). True is visible."""
        return _from_tensor("visible", visible)

    @classmethod
    def from_intervals(cls, starts: Any, ends: Any, keys: int) -> Mask:
        """Query i sees key j if starts[.., i, m] <= j < ends[.., i, m] for some m.

        Both are int32 or int64, (batch or 1, heads or 1, queries, intervals). The intervals may be
        empty, overlap and pass the keys. Memory grows with them, and not with queries * keys.
        """
        keys = _size("keys", keys)
        return indexed(
            backend_of("starts", starts).ops.pack_intervals(starts=starts, ends=ends, keys=keys),
            keys,
        )

    @classmethod
    def from_function(
        cls,
        mask_mod: Callable[[Any, Any, Any, Any], Any],
        batch: int | None,
        heads: int | None,
        queries: int,
        keys: int,
        *,
        device: Any,
    ) -> Mask:
        """From FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`, which is True where visible.

        None for `batch` or `heads` serves them all with index 0. It needs torch, and evaluates the
        function at every position, a few rows at a time.
        """
        if not callable(mask_mod):
            raise InvalidArgument(f"mask_mod is {mask_mod!r}; a function is accepted")
        sizes = [
            1 if batch is None else _size("batch", batch),
            1 if heads is None else _size("heads", heads),
            _size("queries", queries),
            _size("keys", keys),
        ]
        return indexed(bits_of(mask_mod, sizes, device), sizes[3], *sizes[:2])

    @property
    def shape(self) -> tuple[int, int, int, int]:
        elements = self._parts.elements
        return elements.shape[0], elements.shape[1], elements.shape[-2], self._parts.keys

    @property
    def device(self) -> Any:
        return self._library.device(self._parts.elements)

    def to(self, device: Any) -> Mask:
        """The same mask on another device."""
        arrays = [self._library.move(_own_matrices(part), device) for part in self._parts[:3]]
        return _spread(arrays, self._parts.keys, *self.shape[:2])

    @property
    def density(self) -> float:
        """The share of its blocks of 128 by 128 that attention visits. This waits for the GPU."""
        return self._shares()[0]

    def __repr__(self) -> str:
        described = f"shape={self.shape}, device='{self.device}'"
        if backend_of("mask", self._parts.elements).is_traced:
            return f"Mask({described})"
        visited, partial = self._shares()
        return f"Mask({described}, density={visited:.1%}, partial={partial:.1%})"

    @property
    def _library(self) -> Library:
        return backend_of("mask", self._parts.elements).library

    def _shares(self) -> tuple[float, float]:
        """Of the blocks that are visited, and of those that are partial."""
        index = _own_matrices(self._parts.key_blocks)
        tiles, blocks = (-(-size // MASK_SIDE) for size in self.shape[2:])
        visited, partial = (
            int(index[..., word : ENTRY_WORDS * tiles : ENTRY_WORDS].sum()) for word in (0, 1)
        )
        total = max(math.prod(index.shape[:2]) * tiles * blocks, 1)
        return visited / total, partial / total


def parts_of(mask: Any) -> MaskParts | None:
    """Of what a caller gave as `mask`."""
    if mask is None:
        return None
    return (mask if isinstance(mask, Mask) else _from_tensor("mask", mask))._parts


def bits_of(mask_mod: Callable[..., Any], sizes: Sequence[int], device: Any) -> Any:
    """(batch or 1, heads or 1, queries, words): where the function is true."""
    import torch

    from truetile._torch.grid import in_chunks, on_grid

    if 0 in sizes:
        return packed(torch.empty(sizes, dtype=torch.bool, device=device))
    b, h, q, k = [torch.arange(size, device=device) for size in sizes]
    if sizes[0] * sizes[1] > 1:  # one position shows whether it reads the first two indices
        batch, heads = _own_matrices(on_grid(mask_mod, b, h, q[:1], k[:1])).shape[:2]
        b, h = b[:batch], h[:heads]
    chunks = in_chunks(mask_mod, (b, h, q, k), packed)
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, 2)


def packed(visible: Any) -> Any:
    return backend_of("mask", visible).ops.pack_mask(visible=visible)


def _size(name: str, value: Any) -> Any:
    size = to_scalar(name, value)
    is_integer = type(size) is int or type(size).__name__ == "SymInt"
    if not is_integer or not 0 <= size <= 2**29:
        raise InvalidArgument(f"{name} is {value!r}; an integer from 0 to 2^29 is accepted")
    return size


def _from_tensor(name: str, visible: Any) -> Mask:
    backend = backend_of(name, visible)
    if visible.dtype != backend.library.dtype("bool"):
        raise InvalidArgument(
            f"{name} has dtype {visible.dtype}; bool is accepted, and floats that are added to the "
            "scores go in `bias`"
        )
    if visible.ndim > 4:
        raise InvalidArgument(
            f"{name} has shape {tuple(visible.shape)}; one that broadcasts to "
            "(batch, heads, queries, keys) is accepted"
        )
    backend.library.require_memory(name, visible)
    visible = visible[(None,) * (4 - visible.ndim)]
    batch, heads, _, keys = visible.shape
    return indexed(backend.ops.pack_mask(visible=_own_matrices(visible)), keys, batch, heads)


def _own_matrices(array: Any) -> Any:
    """Without the copies that expanding the first two axes has made."""
    batch, heads = (
        array.stride() if backend_of("mask", array).library.is_torch else array.strides
    )[:2]
    return array[: 1 if batch == 0 else None, : 1 if heads == 0 else None]


def indexed(elements: Any, keys: int, *matrices: int) -> Mask:
    indices = backend_of("mask", elements).ops.index_mask(elements=elements, keys=keys)
    return _spread([elements, *indices], keys, *(matrices or elements.shape[:2]))


def _spread(arrays: list[Any], keys: int, batch: int, heads: int) -> Mask:
    if arrays[0].shape[:2] != (batch, heads):
        broadcast = backend_of("mask", arrays[0]).library.module.broadcast_to
        arrays = [broadcast(array, (batch, heads, *array.shape[2:])) for array in arrays]
    return Mask(MaskParts(arrays[0], arrays[1], arrays[2], keys))
