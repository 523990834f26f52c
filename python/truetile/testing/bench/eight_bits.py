"""Attention in 8 bits, each case after the same in bfloat16."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product

from truetile.testing.attention import Case
from truetile.testing.eight_bits import E4m3Case, E4m3PagedCase, FastCase
from truetile.testing.paged import PagedCase

# As (label, batch, length, heads, KV heads, dim, causal).
MODELS = (
    ("FLUX.1", 1, 4608, 24, 24, 128, False),
    ("Wan-2.1-1.3B", 1, 32760, 12, 12, 128, False),
    ("CogVideoX", 1, 17776, 30, 30, 64, False),
    ("Qwen2.5-7B", 3, 3000, 28, 4, 128, True),
    ("Gemma-3-12B", 1, 12345, 16, 8, 256, True),
)


def eight_bits(on_gpu: bool) -> Iterator[Case]:
    shrink = 1 if on_gpu else 128
    tuned = product(((16, 128), (8, 256)), ((4, 4096), (1, 16384)), (False, True))
    shapes = [("", *size, heads, heads, dim, causal) for (heads, dim), size, causal in tuned]
    for label, batch, length, heads, kv_heads, dim, causal in (*shapes, *MODELS):
        tokens = length // shrink
        case = Case(batch, tokens, tokens, heads, kv_heads, dim, dim, causal=causal, label=label)
        yield case
        yield E4m3Case(**asdict(case))
        if not causal and dim > 64:
            yield FastCase(**asdict(case))
    for requests, queries in ((8, 2048 // shrink), (64, 1)):
        paged = PagedCase(1, 0, 0, 32, 8, 128, 128).serve([(queries, 4096 // shrink)] * requests)
        yield paged
        for kind in (PagedCase, E4m3PagedCase):
            yield kind(**asdict(replace(paged, fp8_scales="float")))
