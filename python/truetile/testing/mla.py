"""The cases of mla_decode. Their reference is that of packed attention."""

import importlib
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product
from typing import Any

import numpy as np

from truetile._ops.mla import LATENT_DIM, ROPE_DIM
from truetile.testing.accuracy import Outcome, describe, one_rounding
from truetile.testing.arrays import cast, contiguous, largest, library_of
from truetile.testing.attention_reference import Expectation, whole
from truetile.testing.machine import Machine
from truetile.testing.paged import ODD_PAGE_SIZES, PagedCase, ScaleKind, cache_scales, lay_out
from truetile.testing.timing import Cost

DEEPSEEK_SCALE = 192**-0.5

# With one head these mean: contiguous, gaps between the pages, and gaps between the rows.
CACHE_LAYOUTS = ("nhd", "interleaved", "side-by-side")
# "fused" has both parts in one array, as FlashMLA does, and "heads-first" is SGLang's view.
QUERY_LAYOUTS = ("apart", "fused", "heads-first")


def split_queries(layout: str, q: Any) -> dict[str, Any]:
    """The two parts of (requests, queries, heads, 576), with the strides of one of QUERY_LAYOUTS.

    Only "fused" keeps the axis of a lone query.
    """
    if layout != "fused" and q.shape[1] == 1:
        q = q[:, 0]
    q_nope, q_pe = q[..., :LATENT_DIM], q[..., LATENT_DIM:]
    if layout == "apart":
        q_nope, q_pe = contiguous(q_nope), contiguous(q_pe)
    elif layout == "heads-first":
        q_nope = contiguous(q_nope.swapaxes(0, -2)).swapaxes(0, -2)
    return {"q_nope": q_nope, "q_pe": q_pe}


@dataclass(frozen=True)
class MlaCase(PagedCase):
    """A paged case with one KV head, whose values are the first columns of its keys."""

    batch: int = 1
    queries: int = 0
    keys: int = 0
    heads: int = 128
    kv_heads: int = 1
    head_dim: int = LATENT_DIM + ROPE_DIM
    value_dim: int = LATENT_DIM
    page_size: int = 64
    ragged: bool = False
    query_layout: str = "apart"
    query_gain: float = 1  # the standard deviation of q
    operation = "mla_decode"
    caches = ("kv_cache",)

    def decode(self, lengths: Iterable[int], queries: int = 1) -> "MlaCase":
        """The same call on requests of these many keys."""
        return self.serve([(queries, keys) for keys in lengths])

    def _describe_batch(self) -> str:
        return describe(
            super()._describe_batch(),
            "" if self.query_layout == "apart" else self.query_layout,
            "" if self.query_gain == 1 else f"gain({self.query_gain:g})",
        )

    def cost(self) -> Cost:
        pairs = sum(
            min(queries, keys) * (2 * keys - min(queries, keys) + 1) // 2
            for queries, keys in self.requests
        )
        size, width = np.dtype(self.dtype).itemsize, self.head_dim + self.value_dim
        cache = self.keys * self.head_dim * (1 if self.fp8_scales else size)  # V is part of K
        return Cost(
            2 * pairs * self.heads * width, cache + self.queries * self.heads * width * size
        )

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for mla_decode."""
        kv_scale = cache_scales(self.fp8_scales, 1, machine)["k_scale"]
        cache = self._cache(machine, self.head_dim, kv_scale, seed=1)
        cache, _gaps = lay_out(self.layout, cache, cache[..., :ROPE_DIM])
        requests = len(self.requests)
        shape = (requests, self.queries // requests, self.heads, self.head_dim)
        q = cast(machine.randn(shape, "float32", seed=0) * self.query_gain, self.dtype)
        return {
            **split_queries(self.query_layout, q),
            "kv_cache": cache[:, :, 0],
            **self._table_and_lengths(machine),
            "scale": self.head_dim**-0.5 if self.scale is None else self.scale,
            "kv_scale": kv_scale,
            "num_splits": self.num_splits,
        }

    def unpaged(self, arguments: dict[str, Any]) -> dict[str, Any]:
        q = self._whole_q(arguments)
        k = self._gather(arguments["kv_cache"][:, :, None], arguments["kv_scale"])
        return {"q": q.reshape(-1, self.heads, self.head_dim), "k": k, "v": k[..., :LATENT_DIM]}

    def check(self, machine: Machine) -> list[Outcome]:
        arguments = self.arguments(machine)
        unpaged = self.unpaged(arguments)
        expectation = Expectation(self, whole(self), unpaged)
        if self.query_gain > 1:
            # Plain attention rounds large scores so badly that twice its error would pass anything.
            # With float32 scores, only P and the output are rounded.
            expectation.tighten("out", 2 * one_rounding(largest(unpaged["v"]), self.dtype))
        first, *others = machine.per_cluster_setting(partial(self._outcome, arguments, expectation))
        # Most cases have one kernel under both settings.
        return [first, *(outcome for outcome in others if outcome != first)]

    def _as_dense(self) -> None:
        """torch has no kernel for it, and would copy K for every head."""

    def _paged_peers(self) -> dict[str, Callable[[dict[str, Any]], Any]]:
        return super()._paged_peers() | {"flashmla": self._flash_mla}

    def _whole_q(self, tensors: dict[str, Any]) -> Any:
        """As (requests, queries, heads, 576)."""
        q = library_of(tensors["q_pe"]).concatenate([tensors["q_nope"], tensors["q_pe"]], -1)
        return q.reshape(len(self.requests), -1, self.heads, self.head_dim)

    def _flash_attention_3(self, tensors: dict[str, Any]) -> Any:
        widths = LATENT_DIM, ROPE_DIM
        q_nope, q_pe = self._whole_q(tensors).split(widths, -1)
        attend = super()._flash_attention_3(tensors | {"q": q_pe, "cu_seqlens_q": None})

        def decode(cache: Any) -> Any:
            latent, rope = cache[:, :, None].split(widths, -1)
            return attend(rope, latent, qv=q_nope, softmax_scale=tensors["scale"])

        return decode

    def _flash_mla(self, tensors: dict[str, Any]) -> Any:
        flash_mla = importlib.import_module("flash_mla")
        q, table, lengths = self._whole_q(tensors), tensors["page_table"], tensors["kv_lens"]
        metadata = flash_mla.get_mla_metadata(lengths, q.shape[1] * self.heads, 1)
        options = {"softmax_scale": tensors["scale"], "causal": True}

        def decode(cache: Any) -> Any:
            inputs = q, cache[:, :, None], table, lengths, LATENT_DIM
            return flash_mla.flash_mla_with_kvcache(*inputs, *metadata, **options)[0]

        return decode if self.page_size == 64 else None


TILED_PAGE_SIZES = (8, 16, 24, 64, 128, 256)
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


def cases(machine: Machine) -> list[MlaCase]:
    """Between them they reach every kernel."""
    return [*_every_kernel(machine.dtypes), *_shape_cases(), *_score_cases(), *_split_cases()]
