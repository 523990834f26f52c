"""What this machine can do at best, measured with its own libraries."""

from dataclasses import dataclass

from truetile.testing.bench.timing import time_on_cpu, time_on_gpu
from truetile.testing.conformance.algebra import library_of
from truetile.testing.machine import Machine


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

    def floor_seconds(self, flops: int, moved_bytes: int) -> float:
        return max(flops / self.flops_per_second, moved_bytes / self.bytes_per_second)
