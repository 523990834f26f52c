"""The cases that between them reach every kernel of paged_attention."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from truetile.testing.paged_case import LAYOUTS, SCALE_KINDS, PagedCase

TUNED_DIMS = ((64, 64), (128, 128), (192, 128), (192, 192), (256, 256))
PADDED_DIMS = ((8, 8), (40, 56), (96, 96), (136, 128), (64, 160), (200, 248))
PADDED_FP8_DIMS = ((16, 16), (96, 96), (144, 112), (64, 160), (208, 240))
# The first load by TMA, and the others row by row.
TILED_PAGE_SIZES = (8, 16, 48, 64, 256, 672)
ODD_PAGE_SIZES = (1, 3)
HEAD_RATIOS = ((2, 2), (28, 4), (40, 8), (24, 4), (64, 4), (71, 1), (130, 1))

_BASE = PagedCase(1, 0, 0, 8, 2, 128, 128)
_DENSE_Q = replace(_BASE, ragged=False)
# A chunk of a prefill, a long decode, a prefill, padding, and a speculative step.
_MIXED = _BASE.serve([(70, 401), (1, 1500), (45, 45), (0, 0), (4, 257)], margin=3)
_DECODE = _DENSE_Q.serve([(1, 2100), (1, 1), (1, 0), (1, 128), (1, 515)])
_SPECULATIVE = _DENSE_Q.serve([(5, 1027), (5, 5), (5, 130)])
_BATCHES = (
    _BASE.serve([(300, 300), (129, 129), (1, 1)]),  # prefill
    _DENSE_Q.serve([(130, 700), (130, 256)]),  # chunked prefill
    _BASE.serve([(40, 7), (0, 90), (3, 0), (32, 600), (33, 600)]),  # blind rows, one tile and two
    _SPECULATIVE,
    _DECODE,
    _MIXED,
)


def _every_kernel(dtypes: tuple[str, ...]) -> Iterator[PagedCase]:
    """Each on a mixed batch, with either way of loading pages."""
    pick = random.Random(0).choice
    # Neighbours need different kernels, so that threads do not wait for each other's compilation.
    for page_sizes, dtype, fp8, modified, (head_dim, value_dim) in product(
        (TILED_PAGE_SIZES, ODD_PAGE_SIZES), dtypes, (False, True), (False, True), TUNED_DIMS
    ):
        yield replace(
            _MIXED,
            dtype=dtype,
            head_dim=head_dim,
            value_dim=value_dim,
            page_size=pick(page_sizes),
            layout=pick(LAYOUTS),
            fp8_scales=pick(SCALE_KINDS) if fp8 else None,
            softcap=20.0 if modified else None,
            alibi=modified,
        )
    for dtype, fp8 in product(dtypes, (False, True)):  # the portable family's tile for decodes
        yield replace(_SPECULATIVE, dtype=dtype, fp8_scales="heads" if fp8 else None, sinks=True)


def _cache_cases() -> Iterator[PagedCase]:
    for page_size in (*ODD_PAGE_SIZES, *TILED_PAGE_SIZES):
        yield replace(_MIXED, page_size=page_size, shared_pages=200 // page_size + 1)
    for layout, page_size in product(LAYOUTS, (3, 16)):
        yield replace(_SPECULATIVE, layout=layout, page_size=page_size, index_dtype="int64")
    for kind in SCALE_KINDS:
        yield replace(_DECODE, fp8_scales=kind, sinks=True)
    for head_dim, value_dim in PADDED_DIMS:
        yield replace(_MIXED, head_dim=head_dim, value_dim=value_dim, layout="side-by-side")
    for head_dim, value_dim in PADDED_FP8_DIMS:
        yield replace(_MIXED, head_dim=head_dim, value_dim=value_dim, fp8_scales="heads")


def _option_cases() -> Iterator[PagedCase]:
    yield replace(_MIXED, causal=False)
    yield replace(_MIXED, window=(300, None), sinks=True)
    yield replace(_MIXED, causal=False, window=(130, 17), page_size=3)
    yield replace(_MIXED, window=(0, None))
    yield replace(_MIXED, softcap=3.0, sinks=True)
    yield replace(_MIXED, causal=False, window=(200, None), alibi=True)
    for scale in (0.0, -0.2):
        yield replace(_MIXED, scale=scale)
    for heads, kv_heads in HEAD_RATIOS:
        yield replace(_BASE, heads=heads, kv_heads=kv_heads).serve([(21, 150), (1, 400), (2, 33)])


def _split_cases() -> Iterator[PagedCase]:
    for case, num_splits in product((_DECODE, _SPECULATIVE, _MIXED), (1, 3, 32)):
        yield replace(case, num_splits=num_splits, sinks=case is _SPECULATIVE)
    yield replace(_SPECULATIVE, num_splits=4, window=(600, None), softcap=20.0, alibi=True)
    yield _DENSE_Q.serve([(1, 20_000)])
    # More tiles than multiprocessors.
    many = [(1 + request % 3, 37 * request % 300) for request in range(20)]
    yield replace(_BASE, kv_heads=8).serve(many)


def paged_cases(dtypes: tuple[str, ...]) -> list[PagedCase]:
    return [*_every_kernel(dtypes), *_BATCHES, *_cache_cases(), *_option_cases(), *_split_cases()]
