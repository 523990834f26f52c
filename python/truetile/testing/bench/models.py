"""The attention calls of real models, at the sizes at which they are trained and served."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truetile.testing.attention import Case
from truetile.testing.paged import PagedCase

GPT_OSS_WINDOW = (127, None)


@dataclass(frozen=True)
class Shapes:
    """Makes cases at their real size for a GPU, and small ones for a CPU."""

    on_gpu: bool

    def dense(
        self, label: str, batch: int, queries: int, keys: int, *widths: int, **options: Any
    ) -> Case:
        """`widths` are the heads, the KV heads, the head dim and, if it differs, the value dim."""
        heads, kv_heads, *dims = widths
        sizes = self._count(batch), self._length(queries), self._length(keys)
        return Case(*sizes, heads, kv_heads, dims[0], dims[-1], label=label, **options)

    def packed(self, case: Case, lengths: Sequence[int]) -> Case:
        return case.pack([self._length(each) for each in lengths[: self._count(len(lengths))]])

    def paged(
        self, label: str, batch: int, queries: int, keys: int, *widths: int, **options: Any
    ) -> PagedCase:
        heads, kv_heads, dim = widths
        case = PagedCase(1, 0, 0, heads, kv_heads, dim, dim, label=label, **options)
        return case.serve([(self._length(queries), self._length(keys))] * self._count(batch))

    def _count(self, batch: int) -> int:
        return batch if self.on_gpu else 1 + batch.bit_length() // 4

    def _length(self, tokens: int) -> int:
        return tokens if self.on_gpu else min(tokens, 64 + tokens // 128)


def _trained(shapes: Shapes) -> Iterator[Case]:
    """A packed or dropout case follows the plain one that is its baseline."""
    dense, draw = shapes.dense, random.Random(0).randint
    yield dense("ViT-B", 256, 197, 197, 12, 12, 64)
    yield (sentences := dense("sentences", 1024, 32, 32, 12, 12, 64))
    yield shapes.packed(sentences, [draw(8, 64) for _ in range(1024)])
    yield dense("video-frames", 4096, 16, 16, 8, 8, 64)
    yield dense("MiniLM", 256, 128, 128, 12, 12, 32)
    yield dense("DiT-XL", 64, 256, 256, 16, 16, 72)
    yield dense("SigLIP", 32, 729, 729, 16, 16, 72)
    yield dense("Whisper", 1, 1500, 1500, 20, 20, 64)
    yield (bert := dense("BERT", 64, 512, 512, 12, 12, 64))
    yield replace(bert, dropout=0.1)
    yield dense("SmolLM2-135M", 12, 4096, 4096, 9, 3, 64, causal=True)
    yield dense("Phi-3-mini", 2, 4096, 4096, 32, 32, 96, causal=True)
    yield dense("Mistral-7B", 1, 8192, 8192, 32, 8, 128, causal=True, window=(4095, None))
    yield dense("Gemma-2-2B", 2, 8192, 8192, 8, 4, 256, causal=True, softcap=50.0)
    yield dense("DeepSeek-V3", 1, 4096, 4096, 128, 128, 192, 128, causal=True)
    local = {"causal": True, "window": GPT_OSS_WINDOW, "sinks": True}
    yield dense("gpt-oss", 2, 4096, 4096, 64, 8, 64, **local)


def _served(shapes: Shapes) -> Iterator[Case]:
    dense, paged = shapes.dense, shapes.paged
    yield dense("decode", 1, 1, 32768, 8, 1, 128)
    yield dense("decode", 64, 1, 4096, 64, 4, 64)
    yield dense("Mistral-7B", 1, 1, 8192, 32, 8, 128)
    yield dense("Mistral-7B", 64, 1, 4096, 32, 8, 128)
    yield dense("cross-attention", 1, 64, 16384, 16, 16, 64)
    yield dense("cross-attention", 1, 256, 32768, 8, 8, 128)
    yield paged("Mistral-7B", 1, 1, 8192, 32, 8, 128)
    yield paged("Mistral-7B", 8, 1, 2048, 32, 8, 128)
    yield paged("Phi-3-mini", 16, 1, 4096, 32, 32, 96)
    yield paged("Gemma-2-2B", 32, 1, 4096, 8, 4, 256, softcap=50.0)
    for batch, queries in ((64, 1), (64, 4), (256, 1)):
        yield paged("gpt-oss", batch, queries, 4096, 64, 8, 64, window=GPT_OSS_WINDOW, sinks=True)
    yield (whole_cache := paged("gpt-oss", 64, 1, 4096, 64, 8, 64, sinks=True))
    yield replace(whole_cache, fp8_scales="float")


def models(on_gpu: bool) -> Iterator[Case]:
    shapes = Shapes(on_gpu)
    yield from _trained(shapes)
    yield from _served(shapes)
    yield from (replace(case, backward=True) for case in _trained(shapes))
