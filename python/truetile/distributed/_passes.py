"""Forward and backward around the ring. Queries stay, and keys and values travel."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from truetile._ops.attention import Window, attention_backward, attention_forward
from truetile._ops.merge import merge_attention
from truetile.distributed._ring import Ring
from truetile.distributed._shards import chunks_of

ALL = slice(None)
UNMASKED = (None, None)
CAUSAL = (None, 0)


@dataclass(frozen=True)
class Tile:
    """Rows of the two shards, and the window between them."""

    queries: slice
    keys: slice
    window: Window = UNMASKED
    diagonal: bool = False  # each query is in exactly one such tile


def tiles_between(rank: int, source: int, ranks: int, length: int, window: Window) -> list[Tile]:
    """Cover once each pair that is visible to `rank`'s queries among the keys of `source`.

    `window` is in positions of the whole sequence, and None is its only unbounded value.
    """
    half = length // 2
    if window == UNMASKED or (window == CAUSAL and source == rank):
        return [Tile(ALL, ALL, window, diagonal=source == rank)]
    if window == CAUSAL:  # both of the later rank's chunks lie between those of the earlier
        return [Tile(ALL, slice(half)) if source < rank else Tile(slice(half, None), ALL)]
    queries = zip((0, half), chunks_of(rank, ranks), strict=True)
    keys = zip((0, half), chunks_of(source, ranks), strict=True)
    tiles = (
        _between_chunks(first_query, first_key, half, (q_chunk - k_chunk) * half, window)
        for (first_query, q_chunk), (first_key, k_chunk) in product(queries, keys)
    )
    return [tile for tile in tiles if tile]


def _between_chunks(query: int, key: int, size: int, lead: int, window: Window) -> Tile | None:
    """The chunks start at these rows, and the queries are `lead` positions after the keys."""
    left = None if window[0] is None else window[0] - lead
    right = None if window[1] is None else window[1] + lead
    # A bound below 0 leaves only a corner of the square, on whose own diagonal the bound is 0.
    cut = 0
    if left is not None and left < 0:
        cut, key, left, right = -left, key - left, 0, None
    elif right is not None and right < 0:
        cut, query, left, right = -right, query - right, None, 0
    size -= cut
    if size <= 0:
        return None
    left, right = (None if bound is None or bound >= size else bound for bound in (left, right))
    return Tile(slice(query, query + size), slice(key, key + size), (left, right), lead == 0)


@dataclass(frozen=True)
class Passes:
    """Every sum over ranks is kept in float32, and rounded once."""

    ring: Ring
    window: Window
    options: dict[str, Any]  # those that every tile gets unchanged

    def forward(self, q: Any, k: Any, v: Any, sinks: Any) -> tuple[Any, Any]:
        """The output is float32, which is how backward needs it for an accurate delta."""
        batch, queries, heads, _ = q.shape
        out = q.new_zeros((batch, queries, heads, v.shape[3]), dtype=torch.float32)
        lse = out.new_full((batch, heads, queries), -torch.inf)
        for source, (keys, values) in self.ring.circulate((k, v)):
            for tile in self._tiles(source, queries):
                rows = tile.queries
                part = out.new_empty(out[:, rows].shape)
                merged = attention_forward(
                    q[:, rows],
                    keys[:, tile.keys],
                    values[:, tile.keys],
                    part,
                    **self._of(tile, sinks),
                )
                if not tile.diagonal or rows != ALL:  # which comes first, and alone
                    merged = merge_attention((out[:, rows], part), (lse[..., rows], merged[1]))
                if rows == ALL:
                    out, lse = merged
                else:
                    out[:, rows], lse[..., rows] = merged
        return out, lse

    def backward(
        self, q: Any, k: Any, v: Any, sinks: Any, out: Any, lse: Any, dout: Any, dlse: Any
    ) -> tuple[Any, ...]:
        """The sums of dk and dv follow their keys a step behind, and so end where they began."""
        dq, dk, dv = (each.new_zeros(each.shape, dtype=torch.float32) for each in (q, k, v))
        dsinks = None if sinks is None else dq.new_zeros(sinks.shape)
        receive = None
        for source, (keys, values) in self.ring.circulate((k, v)):
            tiles = self._tiles(source, q.shape[1])
            parts = [
                attention_backward(
                    q[:, tile.queries],
                    keys[:, tile.keys],
                    values[:, tile.keys],
                    out[:, tile.queries],
                    lse[..., tile.queries].contiguous(),
                    dout[:, tile.queries],
                    None if dlse is None else dlse[..., tile.queries],
                    **self._of(tile, sinks),
                )
                for tile in tiles
            ]
            if receive:
                dk, dv = receive()
            for tile, (part_dq, part_dk, part_dv, part_dsinks) in zip(tiles, parts, strict=True):
                dq[:, tile.queries].add_(part_dq)
                dk[:, tile.keys].add_(part_dk)
                dv[:, tile.keys].add_(part_dv)
                if part_dsinks is not None:
                    dsinks += part_dsinks
            receive = self.ring.pass_on((dk, dv))
        assert receive
        dq = dq.to(q.dtype)
        dk, dv = receive()
        return dq, dk.to(k.dtype), dv.to(v.dtype), dsinks

    def _tiles(self, source: int, length: int) -> list[Tile]:
        return tiles_between(self.ring.rank, source, self.ring.size, length, self.window)

    def _of(self, tile: Tile, sinks: Any) -> dict[str, Any]:
        return {"window": tile.window, "sinks": sinks if tile.diagonal else None, **self.options}
