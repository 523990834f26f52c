"""The cases of kvcache_attention and append_kv, their references and their checks."""

from dataclasses import dataclass, replace
from itertools import accumulate, cycle, product
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile import _core
from truetile._ops.attention import Window
from truetile.testing.accuracy import Outcome, differing_bytes, same_results
from truetile.testing.arrays import DTYPES, FP8, as_bytes, cast, on_host
from truetile.testing.attention_reference import Expectation, Problem, whole
from truetile.testing.machine import Machine
from truetile.testing.paged import LAYOUTS, SCALE_KINDS, ScaleKind, as_packed, cache_scales, lay_out

CACHES = ("k_cache", "v_cache")
APPEND_KERNEL = "append_kv"
APPEND_PAGES = 30


@dataclass(frozen=True)
class KvCacheCase:
    """The tuples have an entry for each request. Tokens are packed unless all have as many."""

    lengths: tuple[int, ...] = (70, 0, 333)
    queries: tuple[int, ...] = (1, 1, 1)
    new: tuple[int, ...] = (1, 1, 1)
    left_pads: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    room: int = 384
    page_size: int = 0  # 0 gives each request one row of the cache
    heads_first: bool = False  # in the caches' memory
    rotary_dim: int = 0
    interleaved: bool = True
    causal: bool = True
    window: Window = (None, None)
    heads: tuple[int, int] = (6, 2)
    dims: tuple[int, int] = (64, 64)
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        changed = {k: v for k, v in vars(self).items() if v != getattr(KvCacheCase, k)}
        return " ".join(["kvcache", *(f"{name}={value}" for name, value in changed.items())])

    def on_host(self) -> dict[str, Any]:
        """Seeded arguments, in NumPy. Slots that hold no visible key are NaN."""
        random = np.random.default_rng(0)
        (heads, kv_heads), (dim, value_dim) = self.heads, self.dims

        def draw(*shape: int) -> NDArray[Any]:
            return random.standard_normal(shape, np.float32).astype(DTYPES[self.dtype])

        arguments: dict[str, Any] = {"cache_seqlens": np.array(self.lengths, np.int32)}

        def tokens(counts: tuple[int, ...], offsets: str, *shape: int) -> NDArray[Any]:
            if len(set(counts)) == 1:
                return draw(len(counts), counts[0], *shape)
            arguments[offsets] = np.array([0, *accumulate(counts)], np.int32)
            return draw(sum(counts), *shape)

        arguments["q"] = tokens(self.queries, "cu_seqlens_q", heads, dim)
        if self.new:
            arguments["k"] = tokens(self.new, "cu_seqlens_k_new", kv_heads, dim)
            arguments["v"] = tokens(self.new, "cu_seqlens_k_new", kv_heads, value_dim)
        if self.left_pads:
            arguments["cache_leftpad"] = np.array(self.left_pads, np.int32)
        if self.rows:
            arguments["cache_batch_idx"] = np.array(self.rows, np.int64)
        if self.rotary_dim:
            angles = random.uniform(0, 7, (self.room + max(self.queries), self.rotary_dim // 2))
            arguments["rotary_cos"] = np.cos(angles).astype(DTYPES[self.dtype])
            arguments["rotary_sin"] = np.sin(angles).astype(DTYPES[self.dtype])
        size = self.page_size or self.room
        pages = (max(self.rows, default=len(self.lengths)) + 1) * (self.room // size)
        if self.page_size:
            arguments["page_table"] = random.permutation(pages).reshape(-1, self.room // size)
        for name, columns in zip(CACHES, self.dims, strict=True):
            cache = arguments[name] = np.full((pages, size, kv_heads, columns), np.nan, "f")
            for request, length in enumerate(self.lengths):
                slots = self._slots(arguments, request, length)
                cache[slots] = draw(len(slots[0]), kv_heads, columns)
            arguments[name] = cast(cache, self.dtype)
        options = {"rotary_interleaved": self.interleaved, "causal": self.causal}
        return arguments | options | {"window": self.window}

    def arguments(self, machine: Machine) -> dict[str, Any]:
        arguments = self.on_host()
        swapped = CACHES if self.heads_first else ()
        arguments |= {name: arguments[name].swapaxes(1, 2).copy() for name in swapped}
        arguments = machine.place_all(arguments)
        return arguments | {name: arguments[name].swapaxes(1, 2) for name in swapped}

    def _slots(self, arguments: dict[str, Any], request: int, end: int, begin: int = -1) -> Any:
        """The pages and places of keys, by default from the first visible one."""
        if begin < 0:
            begin = self.left_pads[request] if self.left_pads else 0
        keys, row = np.arange(begin, end), self.rows[request] if self.rows else request
        if not self.page_size:
            return np.full_like(keys, row), keys
        return arguments["page_table"][row, keys // self.page_size], keys % self.page_size

    def _rotated(self, arguments: dict[str, Any], x: Any, start: int, advances: bool) -> Any:
        if not self.rotary_dim:
            return x
        positions, half = start + np.arange(len(x)) * advances, self.rotary_dim // 2
        cos, sin = (cast(arguments[f"rotary_{f}"][positions, None], "f") for f in ("cos", "sin"))
        first = np.arange(half) * (2 if self.interleaved else 1)
        second = first + (1 if self.interleaved else half)
        wide, result = cast(x, "f"), cast(x, "f").copy()
        # Each is one fused multiply-add in float32.
        result[..., first] = cast(wide[..., first], "d") * cos - wide[..., second] * sin
        result[..., second] = cast(wide[..., second], "d") * cos + wide[..., first] * sin
        return cast(result, self.dtype)

    def stepped(self) -> tuple[dict[str, Any], Problem, dict[str, Any]]:
        """The caches after the call, and the packed attention that it amounts to."""
        arguments = self.on_host()

        def split(name: str, counts: tuple[int, ...]) -> list[Any]:
            rows = arguments[name].reshape(sum(counts), *arguments[name].shape[-2:])
            return np.split(rows, list(accumulate(counts))[:-1])

        masked = self.causal or self.window != (None, None)
        packed: dict[str, list[Any]] = {"q": [], "k": [], "v": []}
        for request, length in enumerate(self.lengths):
            q = split("q", self.queries)[request]
            packed["q"].append(self._rotated(arguments, q, length, masked))
            end = length + (self.new[request] if self.new else 0)
            for name, cache in zip("kv", CACHES, strict=True):
                if self.new:
                    rows = split(name, self.new)[request]
                    rows = self._rotated(arguments, rows, length, True) if name == "k" else rows
                    arguments[cache][self._slots(arguments, request, end, length)] = rows
                packed[name].append(arguments[cache][self._slots(arguments, request, end)])
        case = Problem(1, 0, 0, *self.heads, *self.dims, self.dtype, self.causal, self.window)
        return (
            {name: arguments[name] for name in CACHES},
            case.pack(self.queries, [len(keys) for keys in packed["k"]]),
            {name: np.concatenate(rows) for name, rows in packed.items()},
        )

    def call(self, machine: Machine) -> dict[str, Any]:
        """The results as those of a packed batch, and the bytes of both caches afterwards."""
        arguments = self.arguments(machine)
        out, lse = tt.kvcache_attention(**arguments, return_lse=True)
        results = as_packed(out, lse) if out.ndim == 4 else {"out": out, "lse": lse}
        return results | {name: as_bytes(arguments[name]) for name in CACHES}

    def check(self, machine: Machine) -> list[Outcome]:
        results, again = self.call(machine), self.call(machine)
        caches, packed, inputs = self.stepped()
        errors = Expectation(packed, whole(packed), machine.place_all(inputs)).errors(results)
        for name, cache in caches.items():
            errors[name] = differing_bytes(on_host(results[name]), as_bytes(cache))
        plan = tt.explain(tt.kvcache_attention, **self.arguments(machine))
        return [Outcome.of(self, plan, errors, same_results(results, again))]


def cases(machine: Machine) -> list[KvCacheCase]:
    base = KvCacheCase()
    ragged = replace(base, queries=(140, 3, 0), new=(140, 5, 1), page_size=16)
    bases = (
        replace(base, new=(), room=333, heads_first=True, dims=(128, 128)),
        replace(base, rotary_dim=64, rows=(4, 0, 2)),
        replace(base, rotary_dim=32, interleaved=False, queries=(3,) * 3, causal=False),
        replace(base, left_pads=(69, 0, 101), heads_first=True, dims=(192, 128)),
        replace(ragged, rotary_dim=48, interleaved=False, window=(50, None)),
        replace(ragged, rotary_dim=16, left_pads=(7, 2, 334), rows=(1, 3, 0)),
    )
    return [replace(case, dtype=dtype) for dtype, case in product(("bfloat16", "float16"), bases)]


@dataclass(frozen=True)
class AppendCase:
    dtype: str
    fp8_scales: ScaleKind | None
    layout: str
    page_size: int
    kv_heads: int
    dims: tuple[int, int]

    def __str__(self) -> str:
        cache = f"fp8({self.fp8_scales})" if self.fp8_scales else self.dtype
        shape = "d{}/{} h{}".format(*self.dims, self.kv_heads)
        return f"append {self.dtype} {shape} to {cache} page{self.page_size} {self.layout}"

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Half the slots are written. Some values are beyond what an FP8 cache holds."""
        shuffled = np.random.default_rng(0).permutation(APPEND_PAGES * self.page_size)
        slots = shuffled[::2].astype(np.int32)
        slots[3::7] = -1
        k, v = (
            cast(5 * machine.randn((len(slots), self.kv_heads, dim), "float32", seed), self.dtype)
            for seed, dim in enumerate(self.dims)
        )
        shapes = ((APPEND_PAGES, self.page_size, self.kv_heads, dim) for dim in self.dims)
        earlier = (machine.randn(shape, self.dtype, seed=2) for shape in shapes)
        stored = FP8 if self.fp8_scales else self.dtype
        caches = lay_out(self.layout, *(cast(values, stored) for values in earlier))
        return {
            "k": k,
            "v": v,
            **dict(zip(CACHES, caches, strict=True)),
            "slots": machine.place(slots),
            **cache_scales(self.fp8_scales, self.kv_heads, machine),
        }

    def call(self, machine: Machine) -> dict[str, Any]:
        """The bytes of both caches afterwards."""
        arguments = self.arguments(machine)
        tt.append_kv(**arguments)
        return {name: as_bytes(arguments[name]) for name in CACHES}

    def _expected(self, arguments: dict[str, Any], name: str) -> NDArray[Any]:
        values, slots = on_host(cast(arguments[name], "float32")), on_host(arguments["slots"])
        if self.fp8_scales:
            scale, limit = arguments[f"{name}_scale"], float(ml_dtypes.finfo(FP8).max)
            divisor = np.float32(scale) if isinstance(scale, float) else on_host(scale)[:, None]
            values = (values / divisor).clip(-limit, limit)
        rows = as_bytes(cast(values, FP8 if self.fp8_scales else self.dtype))
        cache = on_host(as_bytes(arguments[f"{name}_cache"])).copy()
        cache[np.divmod(slots[slots >= 0], self.page_size)] = rows[slots >= 0]
        return cache

    def check(self, machine: Machine) -> list[Outcome]:
        before = self.arguments(machine)
        after, again = self.call(machine), self.call(machine)
        errors = {
            cache: differing_bytes(after[cache], self._expected(before, name))
            for name, cache in zip("kv", CACHES, strict=True)
        }
        kernel = APPEND_KERNEL if machine.on_gpu else _core.cpu_kernel()
        return [Outcome.of(self, [kernel], errors, same_results(after, again))]


def append_cases(machine: Machine) -> list[AppendCase]:
    shapes = cycle(((16, 8, (128, 128)), (1, 3, (192, 128)), (3, 1, (16, 80))))
    return [
        AppendCase(dtype, scales, layout, *next(shapes))
        for layout, dtype, scales in product(LAYOUTS, machine.dtypes, (None, *SCALE_KINDS))
    ]
