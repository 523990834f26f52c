"""Compiling the kernels of many cases on every core, before any is timed."""

import os
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import truetile as tt
from truetile.testing.bench.suites import AnyCase
from truetile.testing.block_scaled_cases import ProductCase
from truetile.testing.case import Case
from truetile.testing.conformance import calls, paged
from truetile.testing.machine import Machine
from truetile.testing.paged_case import PagedCase

BYTES_PER_THREAD = 5 * 2**30  # making the largest case's arguments takes about 3 GiB


def _call_once(machine: Machine, case: AnyCase) -> None:
    # What goes wrong here is reported when the case's turn comes, after those before it.
    with suppress(tt.Error, RuntimeError):
        if isinstance(case, PagedCase):
            paged.compute(case, case.arguments(machine))
        elif isinstance(case, Case):
            calls.compute(case, case.arguments(machine), case.arriving_gradients(machine))
        elif isinstance(case, ProductCase):
            arguments = case.arguments(machine)
            for dtype in (case.out_dtype, "float32"):  # the check takes both
                tt.scaled_mm(**arguments | {"out_dtype": machine.dtype(dtype)})


def _threads(machine: Machine) -> int:
    cores = len(os.sched_getaffinity(0))
    if not machine.on_gpu:
        return cores
    import torch

    free_bytes, _ = torch.cuda.mem_get_info()
    return max(1, min(cores, int(free_bytes) // BYTES_PER_THREAD))


def compile_ahead(machine: Machine, cases: Sequence[AnyCase]) -> None:
    # Neighbours share a kernel, and would all wait for the same compilation.
    shuffled = random.Random(0).sample(cases, len(cases))
    context = copy_context()  # a thread does not inherit tt.config
    with ThreadPoolExecutor(_threads(machine)) as pool:
        list(pool.map(lambda case: context.copy().run(_call_once, machine, case), shuffled))
    if machine.on_gpu:
        import torch

        torch.cuda.empty_cache()
