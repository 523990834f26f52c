"""The cases of sparse_attention and append_latent, and their references."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product
from math import inf, nan
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile import _core
from truetile._ops.mla import LATENT_DIM
from truetile.testing.accuracy import (
    Error,
    Errors,
    Outcome,
    describe,
    differing_bytes,
    distance,
    error_limit,
    lse_limit,
    one_rounding,
    require_right,
    same_results,
)
from truetile.testing.arrays import (
    arange,
    as_bytes,
    beside,
    cast,
    largest,
    library_of,
    on_host,
    same,
    store,
)
from truetile.testing.attention_reference import softmax
from truetile.testing.latent_formats import INDEXER_FORMAT, NAN_BYTE, latent_format
from truetile.testing.machine import Machine
from truetile.testing.timing import Bench, Cost, Result

APPEND_KERNEL = "append_latent"
V32, V4 = "deepseek_v3.2", "deepseek_v4"
DIMS = {V32: 576, V4: 512}

_NAN_EVERY = 7  # of the slots under ragged lists, starting with slot 0
_GATHERED_KEYS = 2**14  # at a time, by the reference
_SAMPLED_QUERIES = 8


def _uneven(machine: Machine, tokens: int, dim: int, dtype: str) -> Any:
    """Tokens whose groups of columns differ in size, so that a wrong scale shows."""
    values = machine.randn((tokens, dim), "float32", seed=1)
    size = (arange(tokens, values)[:, None] + arange(dim, values) // 64) % 5
    return cast(values * cast(size + 1, "float32") / 3, dtype)


def _listed_keys(arguments: dict[str, Any], queries: Any) -> tuple[Any, Any]:
    """As (queries, top_k, dim) in q's dtype, and whether each entry counts."""
    q, cache, lens = arguments["q"], arguments["kv_cache"], arguments.get("index_lens")
    slots = cast(arguments["indices"][queries], "int64")
    listed, where = slots != -1, library_of(q).where
    if lens is not None:
        listed &= arange(slots.shape[1], q) < lens[queries][:, None]
    slots = where(listed, slots, 0)
    if name := arguments.get("cache_format"):
        format = latent_format(name, q.shape[-1])
        keys = format.decode(format.tokens_in(as_bytes(cache), slots))
    else:
        keys = cast(cache[slots // cache.shape[1], slots % cache.shape[1]], "float32")
    return cast(where(listed[..., None], keys, 0), str(q.dtype).removeprefix("torch.")), listed


def _attend(arguments: dict[str, Any], q: Any, keys: Any, listed: Any, dtype: str) -> Any:
    """The textbook formula, with every matrix rounded to `dtype`."""
    library, rounded = library_of(q), partial(store, dtype=dtype)
    keys = rounded(keys)
    scores = rounded(rounded(rounded(q) @ keys.swapaxes(1, 2)) * arguments["scale"])
    scores = library.where(listed[:, None], scores, -inf)
    sinks = library.full_like(scores[..., :1], -inf)
    if arguments.get("sinks") is not None:
        sinks[...] = arguments["sinks"][:, None]
    weights, _, lse = softmax(scores, sinks)
    return rounded(rounded(weights) @ keys[..., :LATENT_DIM]), lse[..., 0]


def errors_of(arguments: dict[str, Any], out: Any, lse: Any, queries: Any = None) -> Errors:
    """Of the results of sparse_attention, for all queries or for some."""
    q, dtype = arguments["q"], str(out.dtype).removeprefix("torch.")
    queries = arange(len(q), q) if queries is None else beside(queries, q)
    step, parts, largest_value = max(_GATHERED_KEYS // arguments["indices"].shape[1], 1), [], 0.0
    for first in range(0, len(queries), step):
        own = queries[first : first + step]
        keys, listed = _listed_keys(arguments, own)
        attend = partial(_attend, arguments, q[own], keys, listed)
        parts.append((*attend("float64"), attend(dtype)[0]))
        largest_value = max(largest_value, largest(keys))
    exact, exact_lse, plain = map(library_of(q).concatenate, zip(*parts, strict=True))
    limit = error_limit(plain, exact, dtype)
    if dtype != "float32":
        # Plain attention rounds large scores so badly that twice its error would pass anything.
        # With float32 scores, only P and the output are rounded.
        limit = min(limit, 2 * one_rounding(largest_value, dtype))
    return {
        "out": Error(distance(cast(out[queries], "float64"), exact), limit),
        "lse": Error(distance(cast(lse.T[queries], "float64"), exact_lse), lse_limit(exact_lse)),
    }


@dataclass(frozen=True)
class SparseCase:
    """Ragged lists have repeats, runs of -1 and empty rows, and NaN lies in slots that none has."""

    queries: int = 5  # of each request
    heads: int = 16
    top_k: int = 200
    keys: int = 700  # of each request
    requests: int = 1
    dim: int = 576
    dtype: str = "bfloat16"
    cache_format: str | None = None
    page_size: int = 64
    lists: Literal["ragged", "distinct", "sorted"] = "ragged"
    lens: bool = False
    sinks: bool = False
    any_scales: bool = False  # and not only the powers of two that append_latent writes
    num_splits: int | None = None
    index_dtype: str = "int32"
    scale: float | None = None
    query_gain: float = 1  # the standard deviation of q
    has_baseline = False

    def __str__(self) -> str:
        return describe(
            f"sparse d{self.dim} h{self.heads} b{self.requests} s{self.queries}/{self.keys}",
            f"top{self.top_k} page{self.page_size}",
            self.cache_format or ("" if self.dtype == "bfloat16" else self.dtype),
            "" if self.lists == "distinct" else self.lists,
            *(name for name in ("lens", "sinks", "any_scales") if getattr(self, name)),
            f"splits({self.num_splits})" if self.num_splits else "",
            "" if self.index_dtype == "int32" else self.index_dtype,
            "" if self.scale is None else f"scale({self.scale:.3g})",
            "" if self.query_gain == 1 else f"gain({self.query_gain:g})",
        )

    @property
    def _room(self) -> int:
        """The slots of a request."""
        return self.keys + -self.keys % self.page_size

    @property
    def _is_prefill(self) -> bool:
        """Whether its queries share keys so much that each is read from memory once."""
        return self.queries * self.top_k > self.keys

    def cost(self) -> Cost:
        queries, width = self.requests * self.queries, self.dim + LATENT_DIM
        size = np.dtype(self.dtype).itemsize
        token = self.dim * size
        if self.cache_format:
            format = latent_format(self.cache_format, self.dim)
            token = format.value_bytes + format.scale_bytes
        keys = self.requests * min(self.queries * self.top_k, self.keys)
        return Cost(
            2 * queries * self.heads * self.top_k * width,
            keys * token + queries * (self.heads * width * size + 4 * self.top_k),
        )

    def _cache(self, machine: Machine) -> Any:
        """Every request has the same keys, in pages of its own."""
        tokens = _uneven(machine, self._room, self.dim, self.dtype)
        unlisted = slice(0, None, _NAN_EVERY) if self.lists == "ragged" else slice(0)
        if self.cache_format:
            format = latent_format(self.cache_format, self.dim)
            tokens = format.encode(tokens, self.any_scales)
            tokens[unlisted] = NAN_BYTE
            pages = format.paginate(tokens, self.page_size)
        else:
            tokens[unlisted] = nan
            pages = tokens.reshape(-1, self.page_size, self.dim)
        return pages[beside(self._page_ids().argsort() % len(pages), pages)]

    def _page_ids(self) -> NDArray[Any]:
        """Of each request's pages in turn. Those of several requests are shuffled."""
        ids = np.arange(self.requests * self._room // self.page_size)
        return np.random.default_rng(0).permutation(ids) if self.requests > 1 else ids

    def _lists(self) -> tuple[NDArray[Any], NDArray[Any] | None]:
        draw, queries = np.random.default_rng(0), self.requests * self.queries
        if self.lists == "ragged":
            slots = draw.choice(
                np.flatnonzero(np.arange(self.keys) % _NAN_EVERY), (queries, self.top_k)
            )
        else:
            slots = np.stack([draw.choice(self.keys, self.top_k, False) for _ in range(queries)])
        if self.lists == "sorted":
            slots.sort()
        query, entry = np.arange(queries)[:, None], np.arange(self.top_k)
        page, place = np.divmod(slots + query // self.queries * self._room, self.page_size)
        slots = self._page_ids()[page] * self.page_size + place
        if self.lists == "ragged":
            kind = (query + entry // 70) % 4  # of a run: whole, thinned, whole or absent
            slots[(kind == 1) & (draw.random(slots.shape) < 0.3) | (kind == 3)] = -1
            slots[2::9] = -1
        if not self.lens:
            return slots.astype(self.index_dtype), None
        lens = draw.integers(0, self.top_k, queries, endpoint=True)
        lens[::7], lens[3::7] = self.top_k, 0
        beyond = np.where(entry % 2, 0, 2**31 - 1)  # NaN, and outside the pool
        slots = np.where(entry < lens[:, None], slots, beyond)
        return slots.astype(self.index_dtype), lens.astype(self.index_dtype)

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for sparse_attention."""
        shape = self.requests * self.queries, self.heads, self.dim
        indices, lens = self._lists()
        return {
            "q": cast(machine.randn(shape, "float32", seed=0) * self.query_gain, self.dtype),
            "kv_cache": self._cache(machine),
            **machine.place_all({"indices": indices, "index_lens": lens}),
            "sinks": 3 * machine.randn((self.heads,), "float32", seed=2) if self.sinks else None,
            "scale": self.dim**-0.5 if self.scale is None else self.scale,
            "cache_format": self.cache_format,
            "num_splits": self.num_splits,
        }

    def plan(self, arguments: dict[str, Any]) -> tt.Plan:
        return tt.explain("sparse_attention", **arguments, return_lse=True)

    def _compute(self, arguments: dict[str, Any]) -> dict[str, Any]:
        out, lse = tt.sparse_attention(**arguments, return_lse=True)
        return {"out": out, "lse": lse}

    def call(self, machine: Machine) -> object:
        return self._compute(self.arguments(machine))

    def check(self, machine: Machine) -> list[Outcome]:
        arguments = self.arguments(machine)
        results, again = self._compute(arguments), self._compute(arguments)
        errors = errors_of(arguments, **results)
        return [Outcome.of(self, self.plan(arguments), errors, same_results(results, again))]

    def measure(self, bench: Bench) -> Result:
        cost, arguments = self.cost(), bench.with_gain(self.arguments(bench.machine))
        sample = np.unique(np.linspace(0, len(arguments["q"]) - 1, _SAMPLED_QUERIES, dtype=int))
        errors = errors_of(arguments, **self._compute(arguments), queries=sample)
        require_right(self, errors)

        def attend(cache: Any) -> Any:
            return tt.sparse_attention(**arguments | {"kv_cache": cache})

        if self._is_prefill:  # whose keys a model has just written
            seconds = bench.clock(partial(attend, arguments["kv_cache"]))
        else:
            seconds = bench.time_rotating(attend, arguments["kv_cache"], read=cost.bytes)
        return bench.result(self, self.plan(arguments), errors["out"].found, seconds, cost)


def _caches(dtypes: tuple[str, ...]) -> list[SparseCase]:
    plain = [SparseCase(dim=dim, dtype=dtype) for dtype in dtypes for dim in DIMS.values()]
    return plain + [SparseCase(dim=dim, cache_format=name) for name, dim in DIMS.items()]


def _every_kernel(dtypes: tuple[str, ...]) -> Iterator[SparseCase]:
    pick = random.Random(0).choice
    for heads, case in product((16, 72), _caches(dtypes)):
        yield replace(
            case,
            heads=heads,
            page_size=pick((2, 6, 64) if case.cache_format == V4 else (1, 3, 16, 64)),
            lens=pick((False, True)),
            sinks=pick((False, True)),
            index_dtype=pick(("int32", "int64")),
            any_scales=case.cache_format == V32,
        )


def _small_cases() -> Iterator[SparseCase]:
    caches = cycle(_caches(("bfloat16", "float16"))[1:])
    # On and beside the edges of a warp's 16 rows, a tile's 64, and a block of keys.
    for heads, top_k in zip(
        (1, 5, 17, 33, 64, 65, 128, 160), (1, 31, 32, 33, 63, 64, 65, 129), strict=True
    ):
        yield replace(next(caches), heads=heads, top_k=top_k)
    for num_splits, lens in product((1, 3, 32), (False, True)):
        yield replace(
            next(caches), heads=20, top_k=500, num_splits=num_splits, lens=lens, sinks=lens
        )
    for gain, splits in product((3, 10, 100), (None, 3)):
        yield replace(next(caches), heads=40, query_gain=gain, num_splits=splits, sinks=gain == 3)
    for scale in (0.0, -0.1):
        yield replace(next(caches), scale=scale)


def _model_cases(on_gpu: bool) -> Iterator[SparseCase]:
    """Past 256 queries the lengths take another scheduler. A lone query is split the most."""
    model = SparseCase(top_k=2048, keys=20_000) if on_gpu else SparseCase(top_k=40)
    model = replace(model, query_gain=3)
    yield replace(model, queries=300, heads=128 if on_gpu else 2, lens=True)
    yield replace(model, queries=2, requests=3, heads=64, cache_format=V32, lists="distinct")
    yield replace(model, queries=1, heads=128, dim=512, cache_format=V4, sinks=True)
    if on_gpu:
        model = replace(model, keys=3000)
        yield replace(model, queries=270, cache_format=V32, lens=True, index_dtype="int64")
        yield replace(model, queries=400, heads=64, top_k=640, dim=512, lists="sorted")
        yield replace(model, queries=100, heads=128, cache_format=V32, lens=True)


def cases(machine: Machine) -> list[SparseCase]:
    """Between them they reach every kernel."""
    return [*_every_kernel(machine.dtypes), *_small_cases(), *_model_cases(machine.on_gpu)]


@dataclass(frozen=True)
class AppendLatentCase:
    dtype: str
    cache_format: str | None
    dim: int
    page_size: int
    tokens: int = 150

    def __str__(self) -> str:
        cache = f"{self.cache_format or self.dtype} page{self.page_size}"
        return f"append {self.tokens} latents {self.dtype} d{self.dim} to {cache}"

    def _tokens_and_slots(self, machine: Machine) -> tuple[Any, NDArray[Any]]:
        """Some tokens are skipped, some share a slot, and some are too small for any scale."""
        kv = _uneven(machine, self.tokens, self.dim, "float32")
        kv[1::10] *= 1e-6
        kv[2::10] *= 1e3
        kv[5::50] = 0
        slots = np.random.default_rng(0).integers(0, self._pool, self.tokens)
        slots[3::7] = -1
        return cast(kv, self.dtype), slots

    @property
    def _pool(self) -> int:
        return 2 * self.tokens + -2 * self.tokens % self.page_size

    def _cache_with(self, kv: Any, slots: NDArray[Any]) -> Any:
        """As bytes, with NaN in the other slots."""
        format = latent_format(self.cache_format, self.dim) if self.cache_format else None
        tokens = on_host(format.encode(kv) if format else as_bytes(kv))
        pool = np.full((self._pool, tokens.shape[1]), NAN_BYTE, np.uint8)
        for token in np.flatnonzero(slots >= 0):
            pool[slots[token]] = tokens[token]
        if format:
            return format.paginate(pool, self.page_size)
        return pool.reshape(-1, self.page_size, pool.shape[1])

    def _append(self, machine: Machine, kv: Any, slots: NDArray[Any]) -> Any:
        """The bytes of the cache afterwards."""
        stored = machine.place(self._cache_with(kv[:1], slots[:0]))
        cache = stored if self.cache_format else stored.view(kv.dtype)
        tt.append_latent(kv, cache, machine.place(slots), cache_format=self.cache_format)
        return stored

    def call(self, machine: Machine) -> object:
        return self._append(machine, *self._tokens_and_slots(machine))

    def check(self, machine: Machine) -> list[Outcome]:
        inputs = self._tokens_and_slots(machine)
        after, again = self._append(machine, *inputs), self._append(machine, *inputs)
        error = differing_bytes(after, self._cache_with(*inputs))
        kernel = APPEND_KERNEL if machine.on_gpu else _core.cpu_kernel()
        return [Outcome.of(self, [kernel], {"kv_cache": error}, same(after, again))]


def append_cases(machine: Machine) -> list[AppendLatentCase]:
    formats = *DIMS.items(), (INDEXER_FORMAT, 128), (INDEXER_FORMAT, 48)
    pages = cycle((64, 4, 12))
    return [
        *(
            AppendLatentCase(dtype, *format, next(pages))
            for format, dtype in product(formats, ("bfloat16", "float16", "float32"))
        ),
        *(AppendLatentCase(dtype, None, dim, 3) for dtype in machine.dtypes for dim in (576, 40)),
        AppendLatentCase("bfloat16", V32, DIMS[V32], 64, 20_000 if machine.on_gpu else 500),
    ]
