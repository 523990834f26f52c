"""The named sets of cases."""

from collections.abc import Callable, Iterator
from itertools import product

from truetile._case import Case


def dense(on_gpu: bool) -> Iterator[Case]:
    dims = ((64, 64, 32), (128, 128, 16), (192, 128, 16), (192, 192, 16), (256, 256, 8))
    lengths = ((16, 1024), (4, 4096), (1, 16384)) if on_gpu else ((2, 256),)
    for (dim, value_dim, heads), (batch, length), causal in product(dims, lengths, (False, True)):
        yield Case(batch, length, length, heads, heads, dim, value_dim, causal=causal)


def window(on_gpu: bool) -> Iterator[Case]:
    batch, length, left = (2, 8192, 1024) if on_gpu else (1, 1024, 128)
    for dim, value_dim in ((128, 128), (192, 128), (192, 192)):
        yield Case(batch, length, length, 16, 16, dim, value_dim, causal=True, window=(left, None))


def cpu(on_gpu: bool) -> Iterator[Case]:
    for causal in (False, True):
        yield Case(1, 2048, 2048, 8, 8, 64, 64, "bfloat16" if on_gpu else "float32", causal)


SUITES: dict[str, Callable[[bool], Iterator[Case]]] = {"dense": dense, "window": window, "cpu": cpu}
