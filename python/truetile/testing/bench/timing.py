"""Clocks. Each returns the seconds that one call takes."""

import statistics
import time
from collections.abc import Callable

Work = Callable[[], object]

BURSTS = 3
BURST_SECONDS = 0.025
IDLE_SECONDS = 0.1
SUSTAINED_SECONDS = 1.5
MOST_QUEUED_CALLS = 150  # of several kernels each, and still inside the driver's launch queue
SPIN_CYCLES_PER_SECOND = 2e9


def _wall_seconds(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def _gpu_seconds(work: Work, calls: int, spin_seconds: float) -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(spin_seconds * SPIN_CYCLES_PER_SECOND))
    start.record()
    _wall_seconds(work, calls)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def time_on_cpu(work: Work) -> float:
    work()
    calls = max(1, int(BURST_SECONDS / _wall_seconds(work, 1)))
    return statistics.median(_wall_seconds(work, calls) for _ in range(BURSTS))


def time_on_gpu(work: Work) -> float:
    """The median of short bursts, which do not reach the power limit.

    Each is queued behind a spinning kernel, so that gaps on the host are not counted.
    """
    work()
    host_seconds = _wall_seconds(work, 2)
    estimate = _gpu_seconds(work, 2, 4 * host_seconds)
    calls = min(max(2, round(BURST_SECONDS / estimate)), MOST_QUEUED_CALLS)
    bursts = []
    for _ in range(BURSTS):
        time.sleep(IDLE_SECONDS)
        bursts.append(_gpu_seconds(work, calls, 1e-3 + 1.5 * calls * host_seconds))
    return statistics.median(bursts)


def time_sustained(work: Work) -> float:
    """After the GPU has settled at its power limit."""
    calls = max(2, round(SUSTAINED_SECONDS / time_on_gpu(work)))
    _wall_seconds(work, calls)
    return _gpu_seconds(work, calls // 2, 0)


def time_on_host(work: Work) -> float:
    """How long a GPU call keeps the calling thread."""
    import torch

    rounds = []
    for _ in range(21):
        torch.cuda.synchronize()
        rounds.append(_wall_seconds(work, 100))
    return statistics.median(rounds)
