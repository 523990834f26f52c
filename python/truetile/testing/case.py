"""The description of an attention call that `verify` and `bench` share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from truetile import _core
from truetile._attention import Window
from truetile.testing.machine import Machine


@dataclass(frozen=True)
class Cost:
    flops: int
    bytes: int


def _pair(first: object, second: object) -> str:
    return str(first) if first == second else f"{first}/{second}"


def spread(lengths: Sequence[int]) -> str:
    shortest, longest = min(lengths), max(lengths)
    return str(longest) if shortest == longest else f"{shortest}..{longest}"


@dataclass(frozen=True)
class Case:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str = "bfloat16"
    causal: bool = False
    window: Window = (None, None)
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    backward: bool = False
    dlse: bool = False  # a gradient arrives through LSE as well
    deterministic: bool = False
    # With offsets, batch is 1, and queries and keys count all the packed rows.
    query_offsets: tuple[int, ...] = ()
    key_offsets: tuple[int, ...] = ()
    dropout: float = 0.0

    def pack(
        self, query_lengths: Sequence[int], key_lengths: Sequence[int] = (), margin: int = 0
    ) -> "Case":
        """The same call on a packed batch, with `margin` unused rows at either end."""
        query_offsets = tuple(accumulate(query_lengths, initial=margin))
        key_offsets = tuple(accumulate(key_lengths or query_lengths, initial=margin))
        return replace(
            self,
            batch=1,
            queries=query_offsets[-1] + margin,
            keys=key_offsets[-1] + margin,
            query_offsets=query_offsets,
            key_offsets=key_offsets,
        )

    @property
    def packed(self) -> bool:
        return bool(self.query_offsets)

    @property
    def operation(self) -> str:
        """The name of the forward function."""
        return "varlen_attention" if self.packed else "attention"

    @property
    def sequences(self) -> list[tuple[range, range]]:
        """The rows of q and of k that belong together, in each entry of the batch."""
        queries = pairwise(self.query_offsets or (0, self.queries))
        keys = pairwise(self.key_offsets or (0, self.keys))
        return [(range(*q), range(*k)) for q, k in zip(queries, keys, strict=True)]

    @property
    def windowed(self) -> bool:
        return self.window != (None, None)

    @property
    def plain_scores(self) -> bool:
        return not (self.softcap or self.sinks or self.alibi or self.dropout)

    def _describe_batch(self) -> str:
        if not self.packed:
            return f"b{self.batch} s{_pair(self.queries, self.keys)}"
        lengths = [len(queries) for queries, _ in self.sequences]
        return f"packed b{len(lengths)} s{spread(lengths)}"

    def __str__(self) -> str:
        words = [
            f"d{_pair(self.head_dim, self.value_dim)}",
            f"h{_pair(self.heads, self.kv_heads)}",
            self._describe_batch(),
            "causal" if self.causal else "" if self.windowed else "full",
            "window({},{})".format(*self.window) if self.windowed else "",
            "" if self.scale is None else f"scale({self.scale:g})",
            f"softcap({self.softcap:g})" if self.softcap else "",
            "sinks" if self.sinks else "",
            "alibi" if self.alibi else "",
            f"dropout({self.dropout:g})" if self.dropout else "",
            "" if self.dtype == "bfloat16" else self.dtype,
            "backward" if self.backward else "",
            "dlse" if self.dlse else "",
            "deterministic" if self.deterministic else "",
        ]
        return " ".join(filter(None, words))

    def cost(self) -> Cost:
        count = _core.attention_backward_cost if self.backward else _core.attention_cost
        widths = (self.heads, self.kv_heads, self.head_dim, self.value_dim)
        costs = [
            count((self.batch, len(q), len(k), *widths), self.dtype, self.causal, self.window)
            for q, k in self.sequences
        ]
        return Cost(sum(cost.flops for cost in costs), sum(cost.bytes for cost in costs))

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for the forward function."""
        shapes = {
            "q": self._shape(self.queries, self.heads, self.head_dim),
            "k": self._shape(self.keys, self.kv_heads, self.head_dim),
            "v": self._shape(self.keys, self.kv_heads, self.value_dim),
        }
        arguments: dict[str, Any] = {
            name: machine.randn(shape, self.dtype, seed)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        arguments |= self._mask_and_scores(machine) | {"deterministic": self.deterministic}
        if self.dropout:
            arguments["dropout_p"] = self.dropout
        if self.packed:
            for side, offsets in (("q", self.query_offsets), ("k", self.key_offsets)):
                arguments[f"cu_seqlens_{side}"] = machine.place(np.array(offsets, np.int32))
                arguments[f"max_seqlen_{side}"] = int(np.diff(offsets).max())
        return arguments

    def arriving_gradients(self, machine: Machine) -> dict[str, Any]:
        """Seeded random dout and dlse, as far as the case has them."""
        gradients = {}
        if self.backward:
            shape = self._shape(self.queries, self.heads, self.value_dim)
            gradients["dout"] = machine.randn(shape, self.dtype, seed=3)
        if self.dlse:
            shape = self._shape(self.heads, self.queries)
            gradients["dlse"] = machine.randn(shape, "float32", seed=4)
        return gradients

    def _mask_and_scores(self, machine: Machine) -> dict[str, Any]:
        sinks = np.linspace(1, 5, self.heads, dtype=np.float32)
        slopes = np.geomspace(2**-4, 2**-8, self.heads, dtype=np.float32)
        return {name: getattr(self, name) for name in ("causal", "window", "scale", "softcap")} | {
            "sinks": machine.place(sinks) if self.sinks else None,
            "alibi_slopes": machine.place(slopes) if self.alibi else None,
        }

    def _shape(self, *sizes: int) -> tuple[int, ...]:
        return sizes if self.packed else (self.batch, *sizes)
