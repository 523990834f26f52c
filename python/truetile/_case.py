"""The description of an attention call that `verify` and `bench` share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from truetile import _core
from truetile._attention import Window
from truetile._machine import Machine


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

    @property
    def windowed(self) -> bool:
        return self.window != (None, None)

    @property
    def plain_scores(self) -> bool:
        return not (self.softcap or self.sinks or self.alibi)

    def __str__(self) -> str:
        def pair(first: int, second: int) -> str:
            return str(first) if first == second else f"{first}/{second}"

        words = [
            f"d{pair(self.head_dim, self.value_dim)}",
            f"h{pair(self.heads, self.kv_heads)}",
            f"b{self.batch}",
            f"s{pair(self.queries, self.keys)}",
            "causal" if self.causal else "" if self.windowed else "full",
            "window({},{})".format(*self.window) if self.windowed else "",
            "" if self.scale is None else f"scale({self.scale:g})",
            f"softcap({self.softcap:g})" if self.softcap else "",
            "sinks" if self.sinks else "",
            "alibi" if self.alibi else "",
            "" if self.dtype == "bfloat16" else self.dtype,
        ]
        return " ".join(filter(None, words))

    def cost(self) -> _core.Cost:
        sizes = (self.batch, self.queries, self.keys, self.heads, self.kv_heads)
        dims = (self.head_dim, self.value_dim)
        return _core.attention_cost(sizes + dims, self.dtype, self.causal, self.window)

    def arguments(self, machine: Machine) -> dict[str, Any]:
        """Seeded random arguments for truetile.attention."""
        shapes = {
            "q": (self.batch, self.queries, self.heads, self.head_dim),
            "k": (self.batch, self.keys, self.kv_heads, self.head_dim),
            "v": (self.batch, self.keys, self.kv_heads, self.value_dim),
        }
        arguments: dict[str, Any] = {
            name: machine.randn(shape, self.dtype, seed)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        arguments.update(
            causal=self.causal, window=self.window, scale=self.scale, softcap=self.softcap
        )
        if self.sinks:
            arguments["sinks"] = machine.place(np.linspace(1, 5, self.heads, dtype=np.float32))
        if self.alibi:
            slopes = np.geomspace(2**-4, 2**-8, self.heads, dtype=np.float32)
            arguments["alibi_slopes"] = machine.place(slopes)
        return arguments
