"""The cases of paged_attention. Their reference is that of packed attention."""

import importlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product
from math import nan, prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile.testing.accuracy import Outcome, describe, require_right
from truetile.testing.arrays import (
    FP8,
    arange,
    as_bytes,
    as_torch,
    beside,
    cast,
    contiguous,
    library_of,
)
from truetile.testing.attention import PEERS, Case, flash_options
from truetile.testing.attention_reference import Expectation, Part, Problem, sample, spread, whole
from truetile.testing.machine import Machine
from truetile.testing.timing import Bench, Cost, Result, require_agreement, try_peer

if TYPE_CHECKING:
    from typing_extensions import Self

SPARE_PAGES = 2

# "interleaved" has a page of K and one of V in turn; "side-by-side" has them in one row, as HND.
LAYOUTS = ("nhd", "hnd", "interleaved", "side-by-side")
ScaleKind = Literal["float", "tensor", "heads"]
SCALE_KINDS: tuple[ScaleKind, ...] = ("float", "tensor", "heads")


def _heads_first(cache: Any) -> Any:
    return contiguous(cache.swapaxes(1, 2)).swapaxes(1, 2)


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


def as_packed(out: Any, lse: Any) -> dict[str, Any]:
    """The results of a dense q, as those of a packed batch."""
    *batch, heads, dim = out.shape
    rows = prod(batch)
    return {"out": out.reshape(rows, heads, dim), "lse": lse.swapaxes(0, 1).reshape(heads, rows)}


def _unpaged_peer(name: str, dense: Problem, q: Any, k: Any, v: Any) -> Any:
    """A function of k and v, or None."""
    prepare: Any = partial(PEERS[name], dense, q)
    return prepare(k, v) and (lambda k, v: prepare(k, v)())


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
    masked: bool = False  # at random, among each request's new tokens
    operation = "paged_attention"
    caches: ClassVar[tuple[str, ...]] = ("k_cache", "v_cache")  # the names of those arguments

    def serve(self, requests: Sequence[tuple[int, int]], margin: int = 0) -> "Self":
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
    def requests(self) -> list[tuple[int, int]]:
        return [(len(queries), len(keys)) for queries, keys in self.sequences]

    def _describe_batch(self) -> str:
        queries, keys = zip(*self.requests, strict=True)
        return describe(
            f"{'ragged ' if self.ragged else ''}b{len(keys)} s{spread(queries)}/{spread(keys)}",
            f"page{self.page_size}",
            "" if self.layout == "nhd" else self.layout,
            f"shared({self.shared_pages})" if self.shared_pages else "",
            f"fp8({self.fp8_scales})" if self.fp8_scales else "",
            f"splits({self.num_splits})" if self.num_splits else "",
            "" if self.index_dtype == "int32" else self.index_dtype,
            "masked" if self.masked else "",
        )

    def cost(self) -> Cost:
        cost = super().cost()
        if not self.fp8_scales:
            return cost
        size = np.dtype(self.dtype).itemsize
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
        mask = {}
        if self.masked:
            shape = (self.queries, max(queries for queries, _ in self.requests))
            mask["mask"] = machine.place(np.random.default_rng(0).random(shape) < 0.5)
        return mask | {
            "q": machine.randn((*rows, self.heads, self.head_dim), self.dtype, seed=0),
            "k_cache": k_cache,
            "v_cache": v_cache,
            **self._table_and_lengths(machine),
            "cu_seqlens_q": self._indices(machine, self.query_offsets) if self.ragged else None,
            "num_splits": self.num_splits,
            **scales,
            **self._mask_and_scores(machine),
        }

    def shown(self, part: Part, mask: Any) -> Any:
        if part.unused:
            return True
        token = arange(len(part.keys), mask) + len(part.queries) - len(part.keys)
        rows = mask[part.queries.start : part.queries.stop][part.rows]
        return rows[:, token.clip(min=0)] | (token < 0)

    def unpaged(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments with the packed q, k and v that they stand for."""
        packed = {"q": arguments["q"].reshape(self.queries, self.heads, self.head_dim)}
        for name in "kv":
            packed[name] = self._gather(arguments[f"{name}_cache"], arguments[f"{name}_scale"])
        return arguments | packed

    @property
    def has_baseline(self) -> bool:
        return self.fp8_scales is not None

    def compute(self, arguments: dict[str, Any], arriving: object = None) -> dict[str, Any]:
        results = super().compute(arguments, {})
        return results if self.ragged else as_packed(**results)

    def check(self, machine: Machine) -> list[Outcome]:
        arguments = self.arguments(machine)
        return [self._outcome(arguments, Expectation(self, whole(self), self.unpaged(arguments)))]

    def _outcome(self, arguments: dict[str, Any], expectation: Expectation) -> Outcome:
        plan, results, repeatable = self._run_twice(arguments, {})
        return Outcome.of(self, plan, expectation.errors(results), repeatable)

    def measure(self, bench: Bench) -> Result:
        cost, arguments = self.cost_to_time(), bench.with_gain(self.arguments(bench.machine))
        results, unpaged = self.compute(arguments), self.unpaged(arguments)
        errors = Expectation(self, sample(self), unpaged).errors(results)
        require_right(self, errors)
        operation = getattr(tt, self.operation)

        def attend(*caches: Any) -> Any:
            return operation(**arguments | dict(zip(self.caches, caches, strict=True)))

        caches = [arguments[name] for name in self.caches]
        seconds = bench.time_rotating(attend, *caches, read=cost.bytes)
        result = bench.result(self, self.plan(arguments), errors["out"].found, seconds, cost)
        if self.plain_scores and not self.fp8_scales:
            for name, seen, prepare, operands in self._peers(bench, arguments, unpaged):
                with bench.running(name, self):
                    if peer := try_peer(name, prepare, *operands):
                        theirs = peer(*operands).reshape(results["out"].shape)
                        require_agreement(name, self, results["out"], theirs)
                        us = bench.peer_us((name, seen), peer, *operands, read=cost.bytes)
                        result.peers_us[name] = us
        return result

    def _peers(
        self, bench: Bench, arguments: dict[str, Any], unpaged: dict[str, Any]
    ) -> Iterator[tuple[str, Problem, Callable[[], Any], list[Any]]]:
        """Each one's name, the problem that it sees, what prepares its call, and its caches."""
        if dense := self._as_dense():
            for name in bench.chosen_peers(("cudnn", "sdpa")):
                q, *kv = (as_torch(unpaged[x]).unflatten(0, (dense.batch, -1)) for x in "qkv")
                yield name, dense, partial(_unpaged_peer, name, dense, q, *kv), kv
        for name in bench.chosen_peers(self._paged_peers()):
            tensors = {key: as_torch(value) for key, value in arguments.items()}
            # Peers may read the slots and the entries of the table that lie past a request's end.
            tensors["page_table"] = tensors["page_table"].clamp(min=0)
            caches = [tensors[cache].nan_to_num() for cache in self.caches]
            yield name, self, partial(self._paged_peers()[name], tensors), caches

    def _as_dense(self) -> Problem | None:
        """The same attention without pages, if its requests are alike."""
        (queries, keys), *others = set(self.requests)
        widths = self.heads, self.kv_heads, self.head_dim, self.value_dim
        causal = self.causal and queries > 1  # a lone query sees every key
        options = self.dtype, causal, self.window, self.scale
        return None if others else Problem(len(self.requests), queries, keys, *widths, *options)

    def _paged_peers(self) -> dict[str, Callable[[dict[str, Any]], Any]]:
        return {"fa3": self._flash_attention_3}

    def _flash_attention_3(self, tensors: dict[str, Any]) -> Any:
        return partial(
            importlib.import_module("flash_attn_interface").flash_attn_with_kvcache,
            tensors["q"],
            cache_seqlens=tensors["kv_lens"],
            page_table=tensors["page_table"],
            cu_seqlens_q=tensors["cu_seqlens_q"],
            max_seqlen_q=max(self.requests)[0] if self.ragged else None,
            **flash_options(self),
        )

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


TUNED_DIMS = ((64, 64), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512))
PADDED_DIMS = ((8, 8), (40, 56), (96, 96), (136, 128), (64, 160), (200, 248), (328, 264), (64, 512))
PADDED_FP8_DIMS = ((16, 16), (96, 96), (144, 112), (64, 160), (208, 240), (272, 496))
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
    windowed = PagedCase(1, 0, 0, 40, 40, 64, 64, window=(127, None), sinks=True)
    for dtype, fp8, dim in product(dtypes, (False, True), (64, 128)):  # the kernel for decodes
        sized = replace(windowed, dtype=dtype, head_dim=dim, value_dim=dim)
        scaled = replace(sized, fp8_scales="heads" if fp8 else None)
        yield scaled.serve([(2, 5 * request) for request in range(40)])
        yield replace(scaled, kv_heads=5, window=(None, None), alibi=True).serve([(2, 3001)])
        yield replace(scaled, kv_heads=5).serve([(4, 300), (4, 3), (4, 131)])
        yield replace(scaled, window=(None, None)).serve([(1, 97 * n % 700) for n in range(20)])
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
    for case in (_MIXED, _SPECULATIVE):
        yield replace(case, causal=False, masked=True)
    for scale in (0.0, -0.2):
        yield replace(_MIXED, scale=scale)
    for heads, kv_heads in HEAD_RATIOS:
        yield replace(_BASE, heads=heads, kv_heads=kv_heads).serve([(21, 150), (1, 400), (2, 33)])


def _split_cases() -> Iterator[PagedCase]:
    for case, num_splits in product((_DECODE, _SPECULATIVE, _MIXED), (1, 3, 32)):
        yield replace(case, num_splits=num_splits, sinks=case is _SPECULATIVE)
    yield replace(_SPECULATIVE, num_splits=4, window=(600, None), softcap=20.0, alibi=True)
    yield _DENSE_Q.serve([(1, 20_000)])
    # Stream-K on ragged queries: decodes, a request of two tiles, and a window that splits none.
    yield _BASE.serve([(1, 2100), (1, 1), (0, 0), (1, 515)], margin=1)
    yield _BASE.serve([(37, 900), *[(1, 700)] * 5])
    yield replace(_BASE, window=(127, None), sinks=True).serve([(2, 7 * n) for n in range(50)])
    # More tiles than multiprocessors.
    many = [(1 + request % 3, 37 * request % 300) for request in range(20)]
    yield replace(_BASE, kv_heads=8).serve(many)


def cases(machine: Machine) -> list[PagedCase]:
    """Between them they reach every kernel."""
    return [
        *_every_kernel(machine.dtypes),
        *_BATCHES,
        *_cache_cases(),
        *_option_cases(),
        *_split_cases(),
    ]
