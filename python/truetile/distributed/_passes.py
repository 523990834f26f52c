"""Forward and backward around the ring. Queries stay, and keys and values travel."""

from dataclasses import dataclass
from typing import Any

import torch

from truetile._ops.attention import Window, attention_backward, attention_forward
from truetile._ops.merge import merge_attention
from truetile.distributed._ring import Ring
from truetile.distributed._tiles import ALL, Tile, tiles_between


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
