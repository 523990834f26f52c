"""The cases of select_keys, and their reference.

Scores of small integers are exact in any order of summing, so their selection is checked exactly,
ties included. Those of random values are checked within a bound.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, cycle, product
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile._dispatch import backend_of
from truetile.testing.accuracy import Error, Errors, Outcome, describe, require_right, same_results
from truetile.testing.arrays import FP8, arange, as_bytes, beside, cast, largest, library_of
from truetile.testing.attention_reference import spread
from truetile.testing.latent_formats import INDEXER_FORMAT, NAN_BYTE, latent_format
from truetile.testing.machine import Machine
from truetile.testing.timing import Bench, Cost, Result

# Of the sum of a score's terms' magnitudes. Hopper's FP8 sums keep about 14 bits, and the errors
# of 128 products add up to about sqrt(128) times that.
SCORE_TOLERANCE = 2.0**-10

_SPARE_PAGES = 2
_PRODUCTS = 2**24  # at a time, by the reference
_SAMPLED_QUERIES = 4
_INPUTS = (
    *("q", "weights", "k_cache", "page_table", "kv_lens"),
    *("k_scales", "cu_seqlens_q", "starts", "ends"),
)


class Scored(NamedTuple):
    """Some queries of one request, by all of its keys."""

    queries: slice
    slots: Any  # of the keys
    seen: Any
    scores: Any
    slack: Any  # how far a right score may be off


def _wrong_choices(part: Scored, chosen: Any, lens: Any, names: Any) -> int:
    """The queries whose lists are wrong. `names` holds what a list calls each key."""
    library, top_k = library_of(chosen), chosen.shape[1]
    where, keys, rows = library.where, len(names), arange(len(chosen), chosen)[:, None]
    chosen, count = cast(chosen, "int64"), part.seen.sum(-1).clip(max=top_k)
    filled = arange(top_k, chosen) < count[:, None]
    wrong = (lens != count) | ((chosen != -1) != filled).any(-1)
    if keys == 0:
        return int(wrong.sum())

    order = names.argsort()
    key = order[library.searchsorted(names[order], chosen).clip(max=keys - 1)]
    wrong |= (filled & ((names[key] != chosen) | ~part.seen[rows, key])).any(-1)
    wrong |= (filled[:, 1:] & (key[:, 1:] <= key[:, :-1])).any(-1)

    kept = library.zeros_like(part.seen)
    kept[library.broadcast_to(rows, key.shape)[filled], key[filled]] = True
    dropped = part.seen & ~kept
    high, low = part.scores + part.slack, part.scores - part.slack
    cut = library.amin(where(kept, high, inf), -1)[:, None]
    last_tie = library.amax(where(kept & (high == cut), arange(keys, chosen), -1), -1)[:, None]
    better = (low > cut) | (low == cut) & (arange(keys, chosen) < last_tie)
    return int((wrong | (dropped & better).any(-1)).sum())


def _wrong_scores(part: Scored, scores: Any) -> Error:
    """As a multiple of the slack, if there is any. What a query does not see must stay -inf."""
    where = library_of(scores).where
    scores = cast(scores[:, : len(part.slots)], "float64")
    off = where(part.seen, scores - part.scores, where(scores == -inf, 0, inf))
    if largest(part.slack) == 0:
        return Error(largest(off), 0)
    return Error(largest(off / part.slack.clip(min=1e-300)), 1)


@dataclass(frozen=True)
class IndexerCase:
    """Its keys lie in shuffled pages, with NaN in every other slot."""

    requests: tuple[tuple[int, int], ...]  # the queries and keys of each
    top_k: int = 100
    heads: int = 64
    dim: int = 128
    page_size: int | None = 64  # without one, each request has a page and there is no table
    integers: bool = True
    scales_apart: bool = False
    ranges: bool = False  # random starts and ends, in place of the causal mask
    positions: bool = False
    index_dtype: str = "int32"
    times_scores_alone: bool = False
    query_gain: float = 1  # the standard deviation of q
    has_baseline = False

    def __str__(self) -> str:
        queries, keys = zip(*self.requests, strict=True)
        flags = "integers", "scales_apart", "ranges", "positions"
        return describe(
            "index scores" if self.times_scores_alone else f"index top{self.top_k}",
            f"d{self.dim} h{self.heads} b{len(keys)} s{spread(queries)}/{spread(keys)}",
            f"pages({self.page_size})" if self.page_size else "",
            *(name for name in flags if getattr(self, name)),
            "" if self.index_dtype == "int32" else self.index_dtype,
        )

    @property
    def _offsets(self) -> list[int]:
        return list(accumulate((queries for queries, _ in self.requests), initial=0))

    @property
    def _longest(self) -> int:
        return max(keys for _, keys in self.requests)

    def cost(self) -> Cost:
        starts, ends = self._ranges()
        pairs, queries = int((ends - starts).clip(min=0).sum()), len(starts)
        cache = sum(keys for _, keys in self.requests) * (self.dim + 4)
        written = pairs if self.times_scores_alone else queries * self.top_k
        return Cost(
            2 * pairs * self.heads * self.dim,
            cache + queries * self.heads * (self.dim + 4) + 4 * written,
        )

    def _ranges(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The keys that each query sees. Some random ranges are empty, or end before they start."""
        ends = np.concatenate([np.arange(keys - n, keys) + 1 for n, keys in self.requests])
        if not self.ranges:
            return np.zeros_like(ends), ends
        draw = np.random.default_rng(1).integers
        lengths = np.concatenate([np.full(queries, keys) for queries, keys in self.requests])
        return draw(0, lengths // 2 + 1), draw(lengths // 3, lengths + 1)

    def _pages(self) -> tuple[NDArray[Any], int, int]:
        """The page table, the pages of the pool, and their size."""
        if not self.page_size:
            return np.arange(len(self.requests))[:, None], len(self.requests), self._longest
        counts = np.array([-(-keys // self.page_size) for _, keys in self.requests])
        table, pages = np.full((len(counts), counts.max()), -1), int(counts.sum()) + _SPARE_PAGES
        used = np.arange(counts.max()) < counts[:, None]
        table[used] = np.random.default_rng(0).permutation(pages)[_SPARE_PAGES:]
        return table, pages, self.page_size

    def _slots(self) -> list[NDArray[Any]]:
        """Of each request's keys."""
        table, _, size = self._pages()
        return [
            (row[:, None] * size + np.arange(size)).ravel()[:keys]
            for row, (_, keys) in zip(table, self.requests, strict=True)
        ]

    def _draw(self, machine: Machine, shape: tuple[int, ...], seed: int, gain: float = 1) -> Any:
        values = cast(machine.randn(shape, "bfloat16", seed), "float32")
        values *= gain
        return values.round().clip(-2, 2) if self.integers else values

    def _cache(self, machine: Machine) -> dict[str, Any]:
        _, pages, size = self._pages()
        codes = as_bytes(cast(self._draw(machine, (pages * size, self.dim), seed=1), FP8))
        scales = abs(self._draw(machine, (pages * size, 1), seed=2)) / 4 + 1
        unused = np.ones(pages * size, bool)
        unused[np.concatenate(self._slots())] = False
        for part in (codes, as_bytes(scales)):
            part[beside(np.flatnonzero(unused), codes)] = NAN_BYTE
        if self.scales_apart:
            keys = codes.reshape(pages, size, self.dim)
            return {"k_cache": keys, "k_scales": scales.reshape(pages, size)}
        tokens = library_of(codes).concatenate([codes, as_bytes(scales)], -1)
        return {"k_cache": latent_format(INDEXER_FORMAT, self.dim).paginate(tokens, size)}

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for select_keys."""
        queries, keys = zip(*self.requests, strict=True)
        indices: dict[str, Any] = {"kv_lens": keys}
        if self.page_size:
            indices["page_table"] = self._pages()[0]
        if len(set(queries)) > 1:
            indices["cu_seqlens_q"] = self._offsets
        if self.ranges:
            indices["starts"], indices["ends"] = self._ranges()
        shape = sum(queries), self.heads, self.dim
        return {
            "q": cast(self._draw(machine, shape, seed=0, gain=self.query_gain), FP8),
            "weights": self._draw(machine, shape[:2], seed=3),
            **self._cache(machine),
            **{name: machine.place(np.array(x, self.index_dtype)) for name, x in indices.items()},
            "top_k": self.top_k,
            "positions": self.positions,
        }

    def _keys(self, arguments: dict[str, Any], slots: Any) -> Any:
        """Scaled, in float64. The scales are positive, so they pass through the ReLU."""
        cache, format = arguments["k_cache"], latent_format(INDEXER_FORMAT, self.dim)
        if not self.scales_apart:
            tokens = format.tokens_in(cache, slots)
        else:
            scales = as_bytes(arguments["k_scales"].reshape(-1, 1))
            parts = [part[slots] for part in (cache.reshape(-1, self.dim), scales)]
            tokens = library_of(cache).concatenate(parts, -1)
        return cast(format.decode(tokens), "float64")

    def reference(self, arguments: dict[str, Any], sampled: bool = False) -> Iterator[Scored]:
        """If `sampled`, only for the last queries of the first and the last request."""
        q, offsets = arguments["q"], self._offsets
        starts, ends = (beside(each, q)[:, None] for each in self._ranges())
        for request, on_host in enumerate(self._slots()):
            first, end = offsets[request : request + 2]
            if sampled:
                is_outer = request in (0, len(self.requests) - 1)
                first = max(first, end - _SAMPLED_QUERIES) if is_outer else end
            if first == end:
                continue
            slots, key = beside(on_host, q), arange(len(on_host), q)
            keys = self._keys(arguments, slots).T
            step = max(_PRODUCTS // (self.heads * max(len(slots), 1)), 1)
            for own in (slice(at, min(at + step, end)) for at in range(first, end, step)):
                rows = cast(cast(q[own], "float32"), "float64")
                weights = cast(arguments["weights"][own], "float64")[:, None]
                scores = (weights @ (rows @ keys).clip(min=0))[:, 0]
                magnitudes = (abs(weights) @ abs(rows))[:, 0] @ abs(keys)
                slack = magnitudes * (0 if self.integers else SCORE_TOLERANCE)
                yield Scored(own, slots, (key >= starts[own]) & (key < ends[own]), scores, slack)

    def plan(self, arguments: dict[str, Any]) -> tt.Plan:
        return tt.explain("select_keys", **arguments)

    def _blank_scores(self, arguments: dict[str, Any]) -> Any:
        weights = arguments["weights"]
        column = library_of(weights).full_like(weights[:, :1], -inf)
        return library_of(weights).tile(column, (1, self._longest))

    def _score(self, arguments: dict[str, Any], scores: Any) -> Any:
        inputs = {name: arguments.get(name) for name in _INPUTS}
        backend_of("q", inputs["q"]).ops.score_keys(**inputs, scores=scores, from_start=False)
        return scores

    def compute(self, arguments: dict[str, Any]) -> dict[str, Any]:
        chosen, lens = tt.select_keys(**arguments, return_lens=True)
        scores = self._score(arguments, self._blank_scores(arguments))
        return {"chosen": chosen, "lens": lens, "scores": scores}

    def errors(
        self, arguments: dict[str, Any], results: dict[str, Any], sampled: bool = False
    ) -> Errors:
        wrong, scores = 0, []
        for part in self.reference(arguments, sampled):
            own = {name: result[part.queries] for name, result in results.items()}
            names = arange(len(part.slots), part.slots) if self.positions else part.slots
            wrong += _wrong_choices(part, own["chosen"], own["lens"], names)
            scores.append(_wrong_scores(part, own["scores"]))
        worst = Error(float(np.max([x.found for x in scores])), max(x.limit for x in scores))
        return {"wrong_lists": Error(wrong, 0), "scores": worst}

    def call(self, machine: Machine) -> object:
        return self.compute(self.arguments(machine))

    def check(self, machine: Machine) -> list[Outcome]:
        arguments = self.arguments(machine)
        results, again = self.compute(arguments), self.compute(arguments)
        errors = self.errors(arguments, results)
        return [Outcome.of(self, self.plan(arguments), errors, same_results(results, again))]

    def measure(self, bench: Bench) -> Result:
        cost = self.cost()
        arguments = replace(self, query_gain=bench.query_gain).arguments(bench.machine)
        results = self.compute(arguments)
        errors = self.errors(arguments, results, sampled=True)
        require_right(self, errors)

        def index(cache: Any) -> Any:
            if self.times_scores_alone:
                return self._score(arguments | {"k_cache": cache}, results["scores"])
            return tt.select_keys(**arguments | {"k_cache": cache})

        if self.page_size:
            seconds = bench.time_rotating(index, arguments["k_cache"])
        else:  # a prefill, whose keys a model has just written
            seconds = bench.clock(partial(index, arguments["k_cache"]))
        plan = self.plan(arguments)
        rate = 2 if str(plan.kernel).startswith("sm90") else 1
        return bench.result(self, plan, errors["scores"].found, seconds, cost, rate)


_DECODES = ((1, 700), (1, 0), (1, 100), (1, 101), (1, 257))
_RAGGED = ((19, 600), (0, 50), (3, 128), (9, 4), (2, 385))


def _small_cases() -> Iterator[IndexerCase]:
    """Hopper has a kernel for few and for many queries, each for up to 32 and 64 heads."""
    pages, dims = cycle((64, 16, None, 8, 256, 24, 128)), cycle((128, 64, 128, 48, 16))
    for number, (heads, requests) in enumerate(product((64, 32, 33, 1), (_DECODES, _RAGGED))):
        case = IndexerCase(requests, heads=heads, dim=next(dims), page_size=next(pages))
        yield replace(case, scales_apart=number % 3 == 1, positions=number % 3 == 2)
        yield replace(case, page_size=next(pages), ranges=True, index_dtype="int64", top_k=33)
        if heads > 1:
            yield replace(case, dim=128, integers=False)
    for page_size, top_k in ((1, 1), (20, 100), (64, 1000)):
        yield IndexerCase(_RAGGED, top_k, heads=8, page_size=page_size, scales_apart=True)


def _model_cases(on_gpu: bool) -> Iterator[IndexerCase]:
    """A round has up to 1024 queries, and fewer where their scores would not fit in scratch."""
    if not on_gpu:
        yield IndexerCase(((2, 5000),), 2048, heads=4)
        return
    yield IndexerCase(((1100, 20_000), (3, 2049), (150, 2100)), 2048, heads=32)
    yield IndexerCase(((1030, 12_000),), 2048, page_size=None, integers=False, scales_apart=True)
    yield IndexerCase(((2, 32_768), (2, 2048), (2, 9000)) * 2, 2048, integers=False)
    yield IndexerCase(((1, 131_072), (600, 3000)), 2048, heads=8, dim=32)


def cases(machine: Machine) -> list[IndexerCase]:
    """Between them they reach every kernel."""
    return [*_small_cases(), *_model_cases(machine.on_gpu)]
