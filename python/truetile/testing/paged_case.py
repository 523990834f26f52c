"""The description of a paged_attention call that `verify` and `bench` share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import nan
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from truetile.testing.case import Case, Cost, spread
from truetile.testing.conformance.algebra import as_bytes, beside, cast, library_of
from truetile.testing.machine import DTYPES, Machine

FP8 = "float8_e4m3fn"
SPARE_PAGES = 2

# "interleaved" has a page of K and one of V in turn; "side-by-side" has them in one row, as HND.
LAYOUTS = ("nhd", "hnd", "interleaved", "side-by-side")
ScaleKind = Literal["float", "tensor", "heads"]
SCALE_KINDS: tuple[ScaleKind, ...] = ("float", "tensor", "heads")
AnyPagedCase = TypeVar("AnyPagedCase", bound="PagedCase")


def _heads_first(cache: Any) -> Any:
    swapped = cache.swapaxes(1, 2)
    return swapped.flatten().reshape(swapped.shape).swapaxes(1, 2)


def lay_out(layout: str, k: Any, v: Any) -> tuple[Any, Any]:
    """The same (pages, page size, KV heads, dim) arrays, with the strides of one of LAYOUTS."""
    dtype, concatenate = k.dtype, library_of(k).concatenate
    k, v = as_bytes(k), as_bytes(v)  # not every kernel of torch takes FP8
    if layout == "hnd":
        k, v = _heads_first(k), _heads_first(v)
    elif layout == "interleaved":
        pages = [cache.reshape(len(cache), -1) for cache in (k, v)]
        both, width = concatenate(pages, -1), pages[0].shape[-1]
        k, v = both[:, :width].reshape(k.shape), both[:, width:].reshape(v.shape)
    elif layout == "side-by-side":
        both, width = _heads_first(concatenate([k, v], -1)), k.shape[-1]
        k, v = both[..., :width], both[..., width:]
    return k.view(dtype), v.view(dtype)


def cache_scales(kind: ScaleKind | None, kv_heads: int, machine: Machine) -> dict[str, Any]:
    """k_scale and v_scale. With their 11 bits, the product with an FP8 code is exact in float32."""
    scales: dict[str, Any] = {}
    for name, first, last in (("k_scale", 0.023, 0.041), ("v_scale", 0.053, 0.019)):
        values = np.linspace(first, last, kv_heads if kind == "heads" else 1, dtype=np.float16)
        if kind == "float":
            scales[name] = float(values[0])
        else:
            scales[name] = machine.place(values.astype(np.float32)) if kind else None
    return scales


def per_row(scale: Any) -> Any:
    """A scale that broadcasts against (..., KV heads, dim)."""
    return scale if isinstance(scale, float) else scale[:, None]


@dataclass(frozen=True)
class PagedCase(Case):
    """A packed case whose keys lie in shuffled pages, with NaN in every other slot."""

    causal: bool = True
    page_size: int = 16
    layout: str = "nhd"
    ragged: bool = True  # otherwise every request has as many queries, and q has four axes
    shared_pages: int = 0  # this many pages of the first request begin the others too
    fp8_scales: ScaleKind | None = None  # with these, the cache is e4m3
    num_splits: int | None = None
    index_dtype: str = "int32"

    def serve(
        self: AnyPagedCase, requests: Sequence[tuple[int, int]], margin: int = 0
    ) -> AnyPagedCase:
        """The same call on requests of (queries, keys), with `margin` unused rows around q."""
        query_offsets = tuple(accumulate((queries for queries, _ in requests), initial=margin))
        key_offsets = tuple(accumulate((keys for _, keys in requests), initial=0))
        return replace(
            self,
            queries=query_offsets[-1] + margin,
            keys=key_offsets[-1],
            query_offsets=query_offsets,
            key_offsets=key_offsets,
        )

    @property
    def operation(self) -> str:
        return "paged_attention"

    @property
    def caches(self) -> tuple[str, ...]:
        """The names of those arguments."""
        return ("k_cache", "v_cache")

    @property
    def requests(self) -> list[tuple[int, int]]:
        return [(len(queries), len(keys)) for queries, keys in self.sequences]

    def _describe_batch(self) -> str:
        queries, keys = zip(*self.requests, strict=True)
        words = [
            f"{'ragged ' if self.ragged else ''}b{len(keys)} s{spread(queries)}/{spread(keys)}",
            f"page{self.page_size}",
            "" if self.layout == "nhd" else self.layout,
            f"shared({self.shared_pages})" if self.shared_pages else "",
            f"fp8({self.fp8_scales})" if self.fp8_scales else "",
            f"splits({self.num_splits})" if self.num_splits else "",
            "" if self.index_dtype == "int32" else self.index_dtype,
        ]
        return " ".join(filter(None, words))

    def cost(self) -> Cost:
        cost = super().cost()
        if not self.fp8_scales:
            return cost
        size = np.dtype(DTYPES[self.dtype]).itemsize
        rows = sum(queries for queries, _ in self.requests) * self.heads
        outside_cache = rows * (self.head_dim + self.value_dim) * size
        return Cost(cost.flops, outside_cache + (cost.bytes - outside_cache) // size)

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for paged_attention."""
        scales = cache_scales(self.fp8_scales, self.kv_heads, machine)
        k_cache, v_cache = lay_out(
            self.layout,
            self._cache(machine, self.head_dim, scales["k_scale"], seed=1),
            self._cache(machine, self.value_dim, scales["v_scale"], seed=2),
        )
        requests = len(self.requests)
        rows = (self.queries,) if self.ragged else (requests, self.queries // requests)
        return {
            "q": machine.randn((*rows, self.heads, self.head_dim), self.dtype, seed=0),
            "k_cache": k_cache,
            "v_cache": v_cache,
            **self._table_and_lengths(machine),
            "cu_seqlens_q": self._indices(machine, self.query_offsets) if self.ragged else None,
            "num_splits": self.num_splits,
            **scales,
            **self._mask_and_scores(machine),
        }

    def unpaged(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments with the packed q, k and v that they stand for."""
        packed = {"q": arguments["q"].reshape(self.queries, self.heads, self.head_dim)}
        for name in "kv":
            packed[name] = self._gather(arguments[f"{name}_cache"], arguments[f"{name}_scale"])
        return arguments | packed

    def _indices(self, machine: Machine, values: Any) -> Any:
        return machine.place(np.array(values, self.index_dtype))

    def _table_and_lengths(self, machine: Machine) -> dict[str, Any]:
        return {
            "page_table": self._indices(machine, self._page_table()[0]),
            "kv_lens": self._indices(machine, np.diff(self.key_offsets)),
        }

    def _cache(self, machine: Machine, dim: int, scale: Any, seed: int) -> Any:
        table, pages = self._page_table()
        spare = np.ones((pages, self.page_size), bool)
        spare[self._places(table)] = False
        values = machine.randn((*spare.shape, self.kv_heads, dim), self.dtype, seed)
        values[machine.place(spare)] = nan
        return cast(values / per_row(scale), FP8) if self.fp8_scales else values

    def _gather(self, cache: Any, scale: Any) -> Any:
        """The values that a cache holds for the packed keys."""
        places = tuple(beside(index, cache) for index in self._places(self._page_table()[0]))
        return cast(cache, "float32")[places] * per_row(scale) if self.fp8_scales else cache[places]

    def _page_table(self) -> tuple[NDArray[Any], int]:
        """With -1 past the end of each request, and the number of pages in the pool."""
        counts = -(-np.diff(self.key_offsets) // self.page_size)
        pages = int(counts.sum()) + SPARE_PAGES
        used = np.arange(counts.max(initial=1)) < counts[:, None]
        table = np.full(used.shape, -1)
        table[used] = np.random.default_rng(0).permutation(pages)[SPARE_PAGES:]
        shared = used & (np.arange(used.shape[1]) < min(self.shared_pages, int(counts[0])))
        return np.where(shared, table[0], table), pages

    def _places(self, table: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The page of each packed key, and its position there."""
        lengths = np.diff(self.key_offsets)
        request = np.repeat(np.arange(len(lengths)), lengths)
        position = np.arange(self.keys) - np.array(self.key_offsets)[request]
        return table[request, position // self.page_size], position % self.page_size
