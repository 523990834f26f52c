"""The cases that between them reach every kernel in the catalogue."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from truetile._case import Case

TUNED_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))
PADDED_DIMS = ((8, 8), (40, 56), (72, 64), (104, 120), (136, 128), (64, 160), (200, 248))


def conformance_cases(dtypes: tuple[str, ...]) -> Iterator[Case]:
    for dtype, (head_dim, value_dim) in product(dtypes, TUNED_DIMS):
        base = Case(1, 331, 523, 4, 2, head_dim, value_dim, dtype)
        yield base
        yield replace(base, queries=523, keys=331, causal=True)
        yield replace(base, batch=2, window=(130, 17), sinks=True)
        yield replace(base, causal=True, softcap=3.0)
        yield replace(base, window=(200, None), alibi=True)
        yield replace(base, causal=True, softcap=20.0, alibi=True, sinks=True)
        # Long enough for the widest tiles.
        yield replace(base, queries=141, keys=6401, heads=2, kv_heads=1, causal=True)
        # More tiles than multiprocessors.
        yield replace(base, batch=5, queries=70, keys=90, heads=28, kv_heads=4, causal=True)
    for dtype, (head_dim, value_dim) in product(dtypes, PADDED_DIMS):
        yield Case(2, 150, 277, 3, 1, head_dim, value_dim, dtype, causal=True)
    for dtype, scale in product(dtypes, (0.0, -0.2)):
        yield Case(1, 129, 300, 2, 2, 64, 64, dtype, causal=True, scale=scale)
