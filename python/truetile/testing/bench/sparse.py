"""The sparse attention of DeepSeek-V3.2 and V4, and the indexer that chooses its keys."""

from collections.abc import Iterator
from dataclasses import replace

from truetile.testing.indexer import IndexerCase
from truetile.testing.sparse import DIMS, SparseCase

KEYS = 32768
# As (heads, dim, top k).
PREFILLS = ((128, 576, 2048), (64, 576, 2048), (16, 576, 2048), (128, 512, 1152), (64, 512, 640))
# As (requests, queries, heads, dim, top k).
DECODES = (
    *((128, queries, heads, 576, 2048) for queries in (2, 1) for heads in (128, 64)),
    *((8, 2, 128, 576, 2048), (8, 1, 64, 576, 2048), (1, 1, 128, 576, 2048)),
    *((128, 2, 128, 512, 1152), (128, 2, 64, 512, 640)),
)
# As (requests, queries, keys).
INDEXED_DECODES = ((128, 2, KEYS), (128, 1, KEYS), (8, 1, KEYS), (1, 1, 4 * KEYS))


def sparse(on_gpu: bool) -> Iterator[SparseCase]:
    """Prefills on a bfloat16 cache, and decodes on an FP8 one."""
    shrink = 1 if on_gpu else 32
    base = SparseCase(4096 if on_gpu else 32, keys=KEYS // shrink, lists="distinct")
    for heads, dim, top_k in PREFILLS:
        case = replace(base, heads=heads, dim=dim, top_k=top_k // shrink)
        yield case
        if (heads, dim, top_k) == PREFILLS[0]:
            yield replace(case, lists="sorted")
    formats = {dim: name for name, dim in DIMS.items()}
    for requests, queries, heads, dim, top_k in DECODES:
        case = replace(base, requests=-(-requests // shrink), queries=queries, heads=heads)
        yield replace(case, dim=dim, top_k=top_k // shrink, cache_format=formats[dim])


def indexer(on_gpu: bool) -> Iterator[IndexerCase]:
    """Scores with their selection, and then the scores alone."""
    shrink = 1 if on_gpu else 32
    prefill = ((4096 if on_gpu else 32, KEYS // shrink),)
    base = IndexerCase(prefill, 2048 // shrink, integers=False)
    cases = [replace(base, heads=heads, page_size=None, scales_apart=True) for heads in (64, 32)]
    for requests, queries, keys in INDEXED_DECODES:
        cases.append(replace(base, requests=((queries, keys // shrink),) * -(-requests // shrink)))
    yield from cases
    yield from (replace(case, times_scores_alone=True) for case in cases)
