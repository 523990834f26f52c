"""The mask between one rank's queries and another's keys, as masks that `attention` takes."""

from dataclasses import dataclass
from itertools import product

from truetile._ops.attention import Window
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
