"""Timing a call whose operand must come from memory, as a model's weights do, and not a cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import truetile as tt
from truetile.testing.bench.timing import Work
from truetile.testing.block_scaled_cases import parts_of, stored_bytes
from truetile.testing.conformance.algebra import as_bytes
from truetile.testing.machine import Machine

ROTATED_BYTES = 600 * 10**6
MOST_COPIES = 256


def _bytes_of(operand: Any) -> int:
    return sum(map(stored_bytes, operand)) if isinstance(operand, tuple) else stored_bytes(operand)


def _copy_of(operand: Any) -> Any:
    if isinstance(operand, tuple):
        return tuple(map(_copy_of, operand))
    parts = [as_bytes(part).clone().view(part.dtype) for part in parts_of(operand)]
    if not isinstance(operand, tt.BlockScaled):
        return parts[0]
    data, scales = parts
    return tt.BlockScaled(data, scales, operand.format, operand.swizzled, operand.global_scale)


def time_rotating(
    machine: Machine,
    clock: Callable[[Work], float],
    call: Callable[[Any], object],
    operand: Any,
    keep_results: bool = False,
) -> float:
    """The seconds of one call. A GPU replays a graph of calls on many copies of the operand,
    which may be a tuple of arrays.

    With `keep_results`, each of those calls also writes to memory of its own.
    """
    if not machine.on_gpu:
        return clock(partial(call, operand))
    import torch

    count = min(-(-ROTATED_BYTES // _bytes_of(operand)), MOST_COPIES)
    copies = [_copy_of(operand) for _ in range(count)]
    call(operand)  # so that nothing is compiled or set up during capture
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for copy in copies:
            results.append(call(copy))
            if not keep_results:
                results.clear()
    return clock(graph.replay) / count
