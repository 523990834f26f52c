"""Attention under the masks and biases of real models."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import truetile as tt
from truetile._mask_parts import MASK_SIDE
from truetile.testing.arrays import as_torch, find_torch
from truetile.testing.attention import Case
from truetile.testing.masks import MaskedCase
from truetile.testing.timing import Cost, Work

Positions = NDArray[np.int16]
_DOCUMENTS = (3714, 1833, 3360, 3902, 1978, 421, 1176)
_TOKENS = sum(_DOCUMENTS)
_REACH = 6  # of a neighbourhood, in each direction


def _documents(i: Positions, lengths: list[int]) -> Any:
    document = np.searchsorted(np.cumsum(lengths[:-1]), i, "right").astype(i.dtype)
    return (document[:, None] == document) & (i[:, None] >= i)


def _short_documents(i: Positions) -> Any:
    draw = random.Random(0).randint
    return _documents(i, [draw(64, 1024) for _ in range(28)])


def _neighbours(i: Positions, tile: tuple[int, int] = (1, 1)) -> Any:
    """On a square grid, whose tokens are ordered in tiles."""
    side, (height, width) = math.isqrt(len(i)), tile
    row, column = divmod(i // (height * width), side // width)
    y, x = row * height + i // width % height, column * width + i % width
    rows, columns = (
        abs(each.clip(_REACH, side - 1 - _REACH)[:, None] - each) <= _REACH for each in (y, x)
    )
    return rows & columns


def _random_blocks(i: Positions) -> Any:
    blocks = len(i) // MASK_SIDE
    kept = np.random.default_rng(0).random((blocks, blocks)).argsort() < blocks // 4
    return kept.repeat(MASK_SIDE, 0).repeat(MASK_SIDE, 1)


PATTERNS: dict[str, Callable[[Positions], Any]] = {
    "documents": lambda i: _documents(i, [each * len(i) // _TOKENS for each in _DOCUMENTS]),
    "short-documents": _short_documents,
    "prefix-LM": lambda i: (i[:, None] >= i) | (i < 1000 * len(i) // 4096),
    "neighbourhood": _neighbours,
    "tiled-neighbourhood": lambda i: _neighbours(i, (8, 16)),
    "random-blocks": _random_blocks,
}


@cache
def _bits_of(pattern: str, length: int) -> NDArray[np.uint8]:
    return np.packbits(PATTERNS[pattern](np.arange(length, dtype=np.int16)), 1)


@dataclass(frozen=True)
class TimedMask(MaskedCase):
    """Its label names its pattern, if it has a mask."""

    @property
    def plain_scores(self) -> bool:
        return False

    def __str__(self) -> str:
        return Case.__str__(self).replace(" full", "")

    def visible(self) -> NDArray[Any]:
        return np.unpackbits(_bits_of(self.label, self.keys), 1).view(np.bool_)

    def _work(self, arguments: dict[str, Any], arriving: dict[str, Any]) -> Work:
        if self.mask and self.backward and isinstance(arguments["q"], np.ndarray) and find_torch():
            arguments = arguments | {"mask": tt.Mask.from_tensor(as_torch(self.visible()))}
        return super()._work(arguments, arriving)

    def cost(self) -> Cost:
        whole = super().cost()
        share = np.count_nonzero(self.visible()) / self.keys**2 if self.mask else 1
        return Cost(round(whole.flops * share), whole.bytes + 2 * math.prod(self.bias or (0,)))


def masks(on_gpu: bool) -> Iterator[Case]:
    tokens, heads = (_TOKENS, 16) if on_gpu else (1024, 2)
    long = TimedMask(1, tokens, tokens, heads, heads, 128, 128)
    batch = replace(long, batch=4, queries=tokens // 4, keys=tokens // 4)
    cases = [
        replace(batch if name == "prefix-LM" else long, label=name, mask=(1, 1))
        for name in PATTERNS
    ]
    dense = (heads, batch.queries, batch.keys)
    biases = [
        replace(batch, label="T5-table", relative_heads=heads),
        replace(
            batch, label="dense-bias", head_dim=64, value_dim=64, bias=dense, bias_dtype="bfloat16"
        ),
    ]
    yield from cases + biases
    yield from (replace(case, backward=True, learned=False) for case in cases + biases)
    yield from (replace(case, backward=True, label=f"learned-{case.label}") for case in biases)
