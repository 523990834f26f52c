"""The description of an mla_decode call that `verify` and `bench` share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from truetile.testing.case import Cost
from truetile.testing.conformance.algebra import cast, library_of
from truetile.testing.machine import DTYPES, Machine
from truetile.testing.paged_case import PagedCase, cache_scales, lay_out

LATENT_DIM, ROPE_DIM = 512, 64
DEEPSEEK_SCALE = 192**-0.5

# With one head these mean: contiguous, gaps between the pages, and gaps between the rows.
CACHE_LAYOUTS = ("nhd", "interleaved", "side-by-side")
# "fused" has both parts in one array, as FlashMLA does, and "heads-first" is SGLang's view.
QUERY_LAYOUTS = ("apart", "fused", "heads-first")


def _packed(array: Any) -> Any:
    return array.flatten().reshape(array.shape)


def split_queries(layout: str, q: Any) -> dict[str, Any]:
    """The two parts of (requests, queries, heads, 576), with the strides of one of QUERY_LAYOUTS.

    Only "fused" keeps the axis of a lone query.
    """
    if layout != "fused" and q.shape[1] == 1:
        q = q[:, 0]
    q_nope, q_pe = q[..., :LATENT_DIM], q[..., LATENT_DIM:]
    if layout == "apart":
        q_nope, q_pe = _packed(q_nope), _packed(q_pe)
    elif layout == "heads-first":
        q_nope = _packed(q_nope.swapaxes(0, -2)).swapaxes(0, -2)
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

    def decode(self, lengths: Iterable[int], queries: int = 1) -> "MlaCase":
        """The same call on requests of these many keys."""
        return self.serve([(queries, keys) for keys in lengths])

    @property
    def operation(self) -> str:
        return "mla_decode"

    @property
    def caches(self) -> tuple[str, ...]:
        return ("kv_cache",)

    def _describe_batch(self) -> str:
        words = [
            super()._describe_batch(),
            "" if self.query_layout == "apart" else self.query_layout,
            "" if self.query_gain == 1 else f"gain({self.query_gain:g})",
        ]
        return " ".join(filter(None, words))

    def cost(self) -> Cost:
        pairs = sum(
            min(queries, keys) * (2 * keys - min(queries, keys) + 1) // 2
            for queries, keys in self.requests
        )
        size, width = np.dtype(DTYPES[self.dtype]).itemsize, self.head_dim + self.value_dim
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
        halves = [arguments["q_nope"], arguments["q_pe"]]
        q = library_of(halves[0]).concatenate(halves, -1)
        k = self._gather(arguments["kv_cache"][:, :, None], arguments["kv_scale"])
        return {"q": q.reshape(-1, self.heads, self.head_dim), "k": k, "v": k[..., :LATENT_DIM]}
