"""The cases that between them reach every attention kernel in the catalogue."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product

from truetile.testing.case import Case

TUNED_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))
FUSED_DIMS = ((64, 64), (128, 128), (192, 192), (256, 256))
PADDED_DIMS = ((8, 8), (40, 56), (72, 64), (104, 120), (136, 128), (64, 160), (200, 248))

_BASE = Case(1, 331, 523, 4, 2, 64, 64)
_MANY_TILES = replace(_BASE, batch=5, queries=70, keys=90, heads=28, kv_heads=4, causal=True)
# Empty sequences, sequences without keys or queries, and ends on and off the edges of tiles.
_PACKED = _BASE.pack((1, 0, 130, 64, 0, 259, 7), (3, 0, 77, 128, 9, 300, 0), margin=3)


def _forward_cases() -> Iterator[Case]:
    yield _BASE
    yield replace(_BASE, queries=523, keys=331, causal=True)
    yield replace(_BASE, batch=2, window=(130, 17), sinks=True)
    yield replace(_BASE, causal=True, softcap=3.0)
    yield replace(_BASE, window=(200, None), alibi=True)
    yield replace(_BASE, causal=True, softcap=20.0, alibi=True, sinks=True)
    # Long enough for the widest tiles.
    yield replace(_BASE, queries=141, keys=6401, heads=2, kv_heads=1, causal=True)
    yield _MANY_TILES
    yield replace(_PACKED, causal=True, sinks=True)


def _backward_cases() -> Iterator[Case]:
    yield replace(_BASE, heads=2, deterministic=True)
    yield replace(_BASE, queries=523, keys=331, causal=True, deterministic=True)
    yield replace(_BASE, batch=2, heads=2, window=(130, 17), sinks=True, dlse=True)
    yield replace(_BASE, heads=2, causal=True, softcap=3.0)
    yield replace(_BASE, heads=2, kv_heads=1, window=(200, None), alibi=True)
    yield replace(_MANY_TILES, batch=3)
    yield replace(_PACKED, deterministic=True)
    yield replace(_PACKED, window=(70, 5), softcap=20.0, alibi=True, sinks=True, dlse=True)


def _long_backward_cases() -> Iterator[Case]:
    """Enough keys for the kernel that adds dq atomically, unless the case forbids it."""
    long = replace(_BASE, queries=200, keys=4300, heads=2, kv_heads=1, causal=True, backward=True)
    yield long
    yield replace(long, deterministic=True, sinks=True)
    yield replace(long, heads=1, causal=False, dlse=True).pack((131, 70), (4300, 2900), margin=3)


def _dropout_cases() -> Iterator[Case]:
    """Blocks that start on and off the spans in which random bits are drawn."""
    small = replace(_BASE, batch=2, queries=141, keys=190, heads=2, kv_heads=1, backward=True)
    yield replace(small, window=(75, 9), sinks=True, dropout=0.1)
    yield replace(_PACKED, heads=2, causal=True, backward=True, dlse=True, dropout=0.5)
    yield replace(small, batch=1, keys=700, backward=False, dropout=0.3)


def _at(
    cases: Iterator[Case], dtypes: tuple[str, ...], dims: tuple[tuple[int, int], ...]
) -> Iterator[Case]:
    # Neighbours need different kernels, so that threads do not wait for each other's compilation.
    for case, dtype, (head_dim, value_dim) in product(cases, dtypes, dims):
        yield replace(case, dtype=dtype, head_dim=head_dim, value_dim=value_dim)


def _both_ways(*cases: Case) -> Iterator[Case]:
    return (replace(case, backward=backward) for case in cases for backward in (False, True))


def conformance_cases(dtypes: tuple[str, ...]) -> Iterator[Case]:
    backward = (replace(case, backward=True) for case in _backward_cases())
    yield from _at(chain(_forward_cases(), backward, _dropout_cases()), dtypes, TUNED_DIMS)
    yield from _at(_long_backward_cases(), dtypes, FUSED_DIMS)
    yield from _at(_both_ways(Case(2, 150, 277, 3, 1, 8, 8, causal=True)), dtypes, PADDED_DIMS)
    scaled = (Case(1, 129, 300, 2, 2, 8, 8, causal=True, scale=scale) for scale in (0.0, -0.2))
    capped = replace(_BASE, heads=2, causal=True, softcap=3.0, alibi=True, dropout=0.1)
    yield from _at(_both_ways(*scaled, capped), dtypes, ((64, 64),))
