"""Clocks, this machine's ceilings, and the Bench on which a case times itself and its peers."""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Protocol

import truetile as tt
from truetile.testing.arrays import (
    as_bytes,
    as_torch,
    find_torch,
    library_of,
    parts_of,
    stored_bytes,
)
from truetile.testing.machine import Machine

Work = Callable[[], object]

BURSTS = 3
BURST_SECONDS = 0.025
IDLE_SECONDS = 0.1
SUSTAINED_SECONDS = 1.5
MOST_QUEUED_CALLS = 150  # of several kernels each, and still inside the driver's launch queue
SPIN_CYCLES_PER_SECOND = 2e9
ROTATED_BYTES = 600 * 10**6
MOST_COPIES = 256
MOST_COPIED_BYTES = 8 * 10**9
OUTSIDE_TORCH = ("fa3", "flashmla", "deepgemm")  # peers whose modules might be truetile's
PEER_AGREEMENT = 2e-2  # relative; it tells rounding from a different mask
# A matrix product does not quite reach the hardware's peak, and caches beat memory.
MOST_PLAUSIBLE_SHARE = 1.5
# Normal q and k give logits with a standard deviation of 1. A trained model's have about 3.
QUERY_GAIN = 3.0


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


@dataclass(frozen=True)
class Cost:
    flops: int
    bytes: int


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float  # of a large matrix product
    bytes_per_second: float  # of a large read
    copy_bytes_per_second: float  # read and written by a large copy

    @classmethod
    def measure(cls, machine: Machine) -> "Ceilings":
        clock = time_on_gpu if machine.on_gpu else time_on_cpu
        size, dtype = (8192, "bfloat16") if machine.on_gpu else (1024, "float32")
        a, b = (machine.randn((size, size), dtype, seed) for seed in range(2))
        floats = 2**28 if machine.on_gpu else 2**25
        memory = machine.randn((floats,), "float32", 0)
        target = library_of(memory).empty_like(memory)

        def copy() -> None:
            target[...] = memory

        flops, size_in_bytes = 2 * size**3, 4 * floats
        return cls(
            flops / clock(lambda: a @ b),
            size_in_bytes / clock(memory.max),
            2 * size_in_bytes / clock(copy),
        )


@dataclass(frozen=True)
class Result:
    case: str
    kernel: str
    # Attention: the largest in the output, or for backward in dq, dk and dv.
    # scaled_mm: the relative error of a float32 output.
    error: float
    us: float
    tflops: float
    gbps: float
    share_of_ceiling: float
    peers_us: dict[str, float] = field(default_factory=dict)
    baseline: str | None = None
    share_of_baseline: float | None = None  # of its TFLOP/s
    best_peer: str | None = None
    best_peer_us: float | None = None  # corrected for the card, if it is a recorded time
    speedup: float | None = None  # over the best peer


def _copy_of(operand: Any) -> Any:
    if isinstance(operand, tt.BlockScaled) and operand.prepared:
        return deepcopy(operand)
    parts = [as_bytes(part).clone().view(part.dtype) for part in parts_of(operand)]
    if not isinstance(operand, tt.BlockScaled):
        return parts[0]
    data, scales = parts
    return tt.BlockScaled(data, scales, operand.format, operand.swizzled, operand.global_scale)


def copies_to_rotate(stored: int, read: int | None = None) -> int:
    """For operands of `stored` bytes. Under a window, a call may `read` only a few of them."""
    wanted = -(-ROTATED_BYTES // min(stored, read or stored))
    return min(wanted, MOST_COPIES, max(1, MOST_COPIED_BYTES // stored))


@dataclass
class Bench:
    machine: Machine
    clock: Callable[[Work], float]  # the seconds that one call takes
    ceilings: Ceilings
    peers: Sequence[str]
    query_gain: float = QUERY_GAIN
    _peer_us: dict[Hashable, float] = field(default_factory=dict)

    def chosen_peers(self, known: Collection[str]) -> list[str]:
        return [name for name in self.peers if name in known and find_torch()]

    @contextmanager
    def running(self, library: str, case: object) -> Iterator[None]:
        """Names the library that crashes the GPU, which otherwise only a later call would show."""
        self.machine.wait()
        try:
            yield
            self.machine.wait()
        except tt.Error:
            raise
        except RuntimeError as error:
            raise tt.Error(f"{library} failed on {case}: {error}") from error

    def with_gain(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Multiplies the queries in place, so that they keep their dtype and strides."""
        if "q_scale" in arguments:
            return arguments | {"q_scale": arguments["q_scale"] * self.query_gain}
        for name in arguments.keys() & {"q", "q_nope", "q_pe"}:
            arguments[name][...] = arguments[name] * self.query_gain
        return arguments

    def time_rotating(
        self,
        call: Callable[..., object],
        *operands: Any,
        read: int | None = None,
        keep_results: bool = False,
    ) -> float:
        """The seconds of a call whose operands come from memory, as a model's weights do.

        A GPU replays a graph of calls on many copies of them, so that its L2 cache holds none.
        With `keep_results`, each of those calls also writes to memory of its own.
        """
        if not self.machine.on_gpu:
            return self.clock(partial(call, *operands))
        import torch

        count = copies_to_rotate(sum(map(stored_bytes, operands)), read)
        copies = [list(map(_copy_of, operands)) for _ in range(count)]
        call(*operands)  # so that nothing is compiled or set up during capture
        graph, results = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            for copy in copies:
                results.append(call(*copy))
                if not keep_results:
                    results.clear()
        return self.clock(graph.replay) / count

    def peer_us(
        self, key: Hashable, call: Callable[..., object], *operands: Any, read: int | None = None
    ) -> float:
        """Timed once for a key, since cases may differ in ways that a peer does not see."""
        if key not in self._peer_us:
            self._peer_us[key] = self.time_rotating(call, *operands, read=read) * 1e6
        return self._peer_us[key]

    def result(
        self, case: object, plan: tt.Plan, error: float, seconds: float, cost: Cost, rate: int = 1
    ) -> Result:
        """`rate` is that of the case's tensor cores, over theirs in 16 bits."""
        computing = cost.flops / rate / self.ceilings.flops_per_second
        if self.machine.on_gpu and computing > MOST_PLAUSIBLE_SHARE * seconds:
            raise tt.Error(f"{case} took {seconds:.3g} s, which is faster than the hardware")
        return Result(
            case=str(case),
            kernel=str(plan.kernel),
            error=error,
            us=seconds * 1e6,
            tflops=cost.flops / seconds / 1e12,
            gbps=cost.bytes / seconds / 1e9,
            share_of_ceiling=max(computing, cost.bytes / self.ceilings.bytes_per_second) / seconds,
        )


class TimedCase(Protocol):
    @property
    def has_baseline(self) -> bool:
        """Whether it is compared with the last case before it that has none."""

    def call(self, machine: Machine) -> object:
        """Launch its kernels, and look at no result."""

    def measure(self, bench: Bench) -> Result:
        """Check a sample of its result, and then time it and its peers."""


def try_peer(
    name: str, prepare: Callable[[], Callable[..., Any] | None], *operands: Any
) -> Callable[..., Any] | None:
    """The call that `prepare` gives, if it runs on the operands.

    None if the peer is not installed, refuses the case, or is truetile under the peer's name.
    """
    modules = set()

    def note(frame: FrameType, *_: object) -> None:
        modules.add(str(frame.f_globals.get("__name__")))

    profiler = sys.getprofile()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each back end that it passes over
        try:
            if (call := prepare()) is None:
                return None
            if name in OUTSIDE_TORCH:
                sys.setprofile(note)  # which sees through aliases and wrappers alike
            call(*operands)
        except (AssertionError, ImportError, OSError, RuntimeError, ValueError, tt.Error):
            return None
        finally:
            sys.setprofile(profiler)
    ours = [module for module in modules if module.startswith("truetile.")]
    return call if all(module.startswith("truetile.testing.") for module in ours) else None


def require_agreement(peer: str, case: object, ours: Any, theirs: Any) -> None:
    if not isinstance(ours, tuple):
        ours, theirs = (ours,), (theirs,)
    # Against the largest result, because dq and dk may be nothing but rounding noise around 0.
    expected = [as_torch(result).float() for result in ours]
    limit = PEER_AGREEMENT * max(result.norm() for result in expected)
    if not all((a.float() - b).norm() <= limit for a, b in zip(theirs, expected, strict=True)):
        raise tt.Error(f"{peer} and truetile disagree on {case}")
