"""The cases that between them reach every kernel of mla_decode."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, product

from truetile.testing.mla_case import CACHE_LAYOUTS, DEEPSEEK_SCALE, QUERY_LAYOUTS, MlaCase
from truetile.testing.paged_case import ScaleKind

# The first load by TMA, and the others row by row.
TILED_PAGE_SIZES = (8, 16, 24, 64, 128, 256)
ODD_PAGE_SIZES = (1, 3)
SCALE_KINDS: tuple[ScaleKind, ...] = ("float", "tensor")
# As (heads, queries): on and beside the edges of a warp's 16 rows, a stage's 32, and tiles.
SHAPES = (
    *((heads, 1) for heads in (1, 5, 16, 17, 32, 33, 40, 64, 65, 72, 128, 160)),
    *((1, 8), (5, 3), (5, 7), (16, 2), (16, 4), (17, 5), (40, 6), (128, 2), (72, 8)),
)

_RAGGED = (700, 1, 0, 257, 3, 90)
_BLOCK_EDGES = (31, 32, 33, 63, 64, 65, 0, 1, 2, 127, 128, 129, 194)
# One for each way of tiling the rows. The fourth is the one that can take a cluster.
_FAMILIES = (
    MlaCase(heads=16).decode(_RAGGED),
    MlaCase(heads=12).decode(_RAGGED, queries=2),
    MlaCase(heads=40).decode(_RAGGED),
    MlaCase(heads=72).decode(_RAGGED, queries=2),
    MlaCase(heads=5, fp8_scales="float").decode(_RAGGED, queries=3),
    MlaCase(heads=40, fp8_scales="tensor").decode(_RAGGED, queries=2),
)


def _every_kernel(dtypes: tuple[str, ...]) -> Iterator[MlaCase]:
    """Each with either way of loading pages."""
    pick = random.Random(0).choice
    # Neighbours need different kernels, so that threads do not wait for each other's compilation.
    for page_sizes, dtype, case in product((TILED_PAGE_SIZES, ODD_PAGE_SIZES), dtypes, _FAMILIES):
        yield replace(
            case,
            dtype=dtype,
            page_size=pick(page_sizes),
            layout=pick(CACHE_LAYOUTS),
            query_layout=pick(QUERY_LAYOUTS),
            index_dtype=pick(("int32", "int64")),
        )


def _shape_cases() -> Iterator[MlaCase]:
    page_sizes = cycle((*TILED_PAGE_SIZES, *ODD_PAGE_SIZES))
    for (heads, queries), layout in zip(SHAPES, cycle(QUERY_LAYOUTS)):
        case = MlaCase(heads=heads, page_size=next(page_sizes), query_layout=layout)
        yield case.decode(_BLOCK_EDGES, queries)
    for (heads, queries), kind in zip(SHAPES[::3], cycle(SCALE_KINDS)):
        case = MlaCase(heads=heads, page_size=next(page_sizes), fp8_scales=kind)
        yield case.decode(_BLOCK_EDGES, queries)


def _score_cases() -> Iterator[MlaCase]:
    for (dtype, num_splits), case in product((("bfloat16", None), ("float16", 3)), _FAMILIES):
        yield replace(
            case, dtype=dtype, query_gain=100, scale=DEEPSEEK_SCALE, num_splits=num_splits
        )
    for scale, case in product((0.0, -0.1), _FAMILIES[1::2]):
        yield replace(case, scale=scale)


def _split_cases() -> Iterator[MlaCase]:
    for num_splits, case in product((1, 4, 32), _FAMILIES):
        yield replace(case, num_splits=num_splits, page_size=16, shared_pages=5)
    # The last split has keys that the first queries do not see.
    for heads in (4, 16):
        yield MlaCase(heads=heads, num_splits=2).decode((65, 66, 33, 130), queries=8)
    for case in _FAMILIES[::3]:
        yield case.decode([9000])
    # More tiles than multiprocessors.
    for case in _FAMILIES[1::2]:
        yield case.decode((37 * request % 100 for request in range(140)), queries=2)


def mla_cases(dtypes: tuple[str, ...]) -> list[MlaCase]:
    return [*_every_kernel(dtypes), *_shape_cases(), *_score_cases(), *_split_cases()]
