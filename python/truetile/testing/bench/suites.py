"""The named sets of cases."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from truetile.testing.attention import Case
from truetile.testing.bench.eight_bits import eight_bits
from truetile.testing.bench.experts import experts
from truetile.testing.bench.masks import masks
from truetile.testing.bench.models import models
from truetile.testing.bench.sparse import indexer, sparse
from truetile.testing.formats import FLOAT_SCALED_FORMATS, FORMATS
from truetile.testing.gemm import GemmCase
from truetile.testing.mla import MlaCase
from truetile.testing.paged import PagedCase
from truetile.testing.quantize import QuantizeCase
from truetile.testing.timing import TimedCase

Suite = Callable[[bool], Iterator[TimedCase]]

DIMS_AND_HEADS = ((64, 64, 32), (128, 128, 16), (192, 128, 16), (192, 192, 16), (256, 256, 8))
SERVING = PagedCase(1, 0, 0, 32, 8, 128, 128)
GEMM_SHAPES = (
    *((8192, 8192, 8192), (4096, 4096, 4096), (4096, 7168, 2048)),
    *((128, 7168, 7168), (16, 7168, 7168), (1, 7168, 16384)),
)
# As (N, K): three of Llama-3-8B, an expert of gpt-oss, and one of Qwen3-30B-A3B.
LAYER_SHAPES = ((4096, 4096), (28672, 4096), (4096, 14336), (5760, 2880), (1536, 2048))
# As (requests, heads, queries, keys).
MLA_SHAPES = (
    (128, 16, 1, 4096),
    (128, 64, 1, 4096),
    (128, 128, 1, 4096),
    (128, 128, 2, 4096),
    (1, 128, 1, 32768),
    (8, 16, 1, 8192),
)
MLA_FP8_SHAPES = ((128, 16, 1, 4096), (128, 128, 1, 4096))
# As (dim, heads, KV heads, batch, length, causal). No rule of the planner may be fitted to these.
NEARBY_SHAPES = (
    (64, 12, 12, 24, 777, False),
    (64, 20, 20, 5, 3000, True),
    (64, 28, 4, 6, 3000, False),
    (64, 24, 8, 1, 12345, True),
    (128, 40, 8, 10, 777, True),
    (128, 20, 20, 13, 777, False),
    (128, 28, 4, 3, 3000, True),
    (128, 12, 12, 1, 12345, False),
    (128, 24, 8, 1, 12345, True),
    (256, 10, 10, 17, 777, True),
    (256, 12, 4, 3, 3000, False),
    (256, 6, 6, 1, 12345, True),
)


def dense(on_gpu: bool) -> Iterator[Case]:
    lengths = ((16, 1024), (4, 4096), (1, 16384)) if on_gpu else ((2, 256),)
    for (dim, value_dim, heads), (batch, length), causal in product(
        DIMS_AND_HEADS, lengths, (False, True)
    ):
        yield Case(batch, length, length, heads, heads, dim, value_dim, causal=causal)


def window(on_gpu: bool) -> Iterator[Case]:
    batch, length, left = (2, 8192, 1024) if on_gpu else (1, 1024, 128)
    for dim, value_dim in ((128, 128), (192, 128), (192, 192)):
        yield Case(batch, length, length, 16, 16, dim, value_dim, causal=True, window=(left, None))


def wide(on_gpu: bool) -> Iterator[TimedCase]:
    """Head dim 512, as in Gemma 4's global layers."""
    length = 8192 if on_gpu else 256
    for backward in (False, True):
        yield Case(1, length, length, 16, 2, 512, 512, causal=True, backward=backward)
    paged = PagedCase(1, 0, 0, 16, 2, 512, 512)
    yield paged.serve([(length // 2, length // 2)])
    yield paged.serve([(1, length // 2)] * 32)


def nearby(on_gpu: bool) -> Iterator[Case]:
    for backward, shape in product((False, True), NEARBY_SHAPES):
        dim, heads, kv_heads, batch, length, causal = shape
        batch, length = (batch, length) if on_gpu else (1, length // 32)
        yield Case(
            batch, length, length, heads, kv_heads, dim, dim, causal=causal, backward=backward
        )


def deterministic(on_gpu: bool) -> Iterator[Case]:
    shapes = ((4, 4096, True), (1, 16384, False)) if on_gpu else ((2, 256, True),)
    for (dim, value_dim, heads), (batch, length, causal) in product(DIMS_AND_HEADS, shapes):
        case = Case(
            batch, length, length, heads, heads, dim, value_dim, causal=causal, backward=True
        )
        yield case
        yield replace(case, deterministic=True)


def dropout(on_gpu: bool) -> Iterator[Case]:
    batch, length = (4, 4096) if on_gpu else (1, 256)
    for (dim, _, heads), backward in product(DIMS_AND_HEADS[:2], (False, True)):
        case = Case(batch, length, length, heads, heads, dim, dim, causal=True, backward=backward)
        yield case
        yield replace(case, dropout=0.1)


def varlen(on_gpu: bool) -> Iterator[Case]:
    length, longest, sequences = (4096, 16384, 32) if on_gpu else (128, 512, 6)
    spread = [round(each) for each in np.geomspace(16, longest, sequences)]
    random.Random(0).shuffle(spread)
    for backward, causal in product((False, True), repeat=2):
        case = Case(4, length, length, 16, 16, 128, 128, causal=causal, backward=backward)
        yield case
        yield case.pack([length] * case.batch)
        yield case.pack(spread)


def prefill(on_gpu: bool) -> Iterator[Case]:
    batch, length = (8, 2048) if on_gpu else (2, 64)
    for page_size in (1, 16, 128, 256):
        yield replace(SERVING, page_size=page_size).serve([(length, 2 * length)] * batch)
    yield Case(batch, length, 2 * length, SERVING.heads, SERVING.kv_heads, 128, 128, causal=True)


def decode(on_gpu: bool) -> Iterator[Case]:
    shrink = 1 if on_gpu else 32

    def decodes(count: int, keys: int) -> list[tuple[int, int]]:
        return [(1, keys // shrink)] * count

    large = SERVING.serve(decodes(64, 4096))
    yield large
    yield replace(large, fp8_scales="float")
    yield replace(large, page_size=256)
    for case in (
        SERVING.serve(decodes(8, 2048)),
        SERVING.serve(decodes(1, 131072)),
        SERVING.serve(decodes(1, 65536) + decodes(63, 1024)),
        SERVING.serve([(2048 // shrink, 4096 // shrink), *decodes(63, 4096)]),
    ):
        yield case
        yield replace(case, page_size=256)


def mla(on_gpu: bool) -> Iterator[Case]:
    shrink = 1 if on_gpu else 16
    for shape in MLA_SHAPES:
        requests, heads, queries, keys = shape
        case = MlaCase(heads=heads).decode([keys // shrink] * -(-requests // shrink), queries)
        yield case
        if shape in MLA_FP8_SHAPES:
            yield replace(case, fp8_scales="float")
        yield replace(case, page_size=16)
    draw = random.Random(0).randint
    yield MlaCase().decode(draw(1, 8192 // shrink) for _ in range(128 // shrink))


def cpu(on_gpu: bool) -> Iterator[Case]:
    for causal in (False, True):
        yield Case(1, 2048, 2048, 8, 8, 64, 64, "bfloat16" if on_gpu else "float32", causal)


def gemm(on_gpu: bool) -> Iterator[GemmCase]:
    shrink = 1 if on_gpu else 16
    for m, n, k in GEMM_SHAPES[:3]:
        for fast in (False, True):
            yield GemmCase(m // shrink, n // shrink, k // shrink, fast=fast)
    for m, n, k in GEMM_SHAPES[3:]:
        for a, b in (("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")):
            yield GemmCase(m, n // shrink, k // shrink, a, b)
            yield GemmCase(m, n // shrink, k // shrink, "bfloat16", b)
    for m, n, k in GEMM_SHAPES:
        yield GemmCase(
            m // shrink if m > 128 else m, n // shrink, k // shrink, "fp8_1x128", "fp8_128x128"
        )


def linear(on_gpu: bool) -> Iterator[GemmCase]:
    """A layer's prepared weights, from a small batch of decodes to a prefill."""
    shrink = 1 if on_gpu else 32
    for (n, k), m in product(LAYER_SHAPES, (32, 128, 256, 1024, 4096)):
        for format in ("mxfp8", "mxfp4"):
            shape = m // shrink, n // shrink, max(k // shrink // 32, 1) * 32
            yield GemmCase(*shape, "bfloat16", format, prepared=True)


def quantize(on_gpu: bool) -> Iterator[QuantizeCase]:
    size = 8192 if on_gpu else 1024
    for format, swizzled in product(FORMATS, (False, True)):
        yield QuantizeCase((size, size), format, swizzled=swizzled)
    for format in FLOAT_SCALED_FORMATS:
        yield QuantizeCase((size, size), format)


def _backward_of(suite: Callable[[bool], Iterator[Case]]) -> Suite:
    return lambda on_gpu: (replace(case, backward=True) for case in suite(on_gpu))


SUITES: dict[str, Suite] = {
    "dense": dense,
    "window": window,
    "dense-backward": _backward_of(dense),
    "window-backward": _backward_of(window),
    "wide": wide,
    "nearby": nearby,
    "models": models,
    "deterministic": deterministic,
    "dropout": dropout,
    "masks": masks,
    "varlen": varlen,
    "8-bit": eight_bits,
    "prefill": prefill,
    "decode": decode,
    "mla": mla,
    "sparse": sparse,
    "indexer": indexer,
    "cpu": cpu,
    "gemm": gemm,
    "linear": linear,
    "experts": experts,
    "quantize": quantize,
}
# What `all` stands for.
WHOLE_TABLE = (
    *("dense", "window", "dense-backward", "window-backward", "nearby", "models"),
    *("prefill", "decode", "mla", "gemm"),
)
